"""Caches on disk: found again, never used when in doubt, and never in generation's way."""

import errno
import os
import resource
import shutil
import signal
import stat
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models.cache import save_prompt_cache
from mlx_lm.tuner.utils import linear_to_lora_layers
from session_tools import cold, reply_to
from small_model import small_model, some_tokens

import dsv4_mlx
from dsv4_mlx import Session
from dsv4_mlx.cache import history
from dsv4_mlx.engine import cache_file
from dsv4_mlx.errors import CacheWarning

pytestmark = pytest.mark.filterwarnings("error::dsv4_mlx.errors.CacheWarning")

SAMPLE = Path(__file__).parents[1] / "samples" / "session-v1.safetensors"
"""What `sample_session` saved. Never make it again: it stands for users' files."""
ROW = some_tokens(30)
PROMPTS = [[n, *ROW] for n in range(8)]


@pytest.fixture
def model():
    return small_model()


def cached(model, folder, prompt=ROW, **options):
    """How much of `prompt` a new session finds. Its reply must be a cold run's."""
    live = Session(model, None, folder, **options)
    reply = reply_to(live, prompt, 1)
    assert reply == cold(model, prompt, reply)
    return live.stats.cached_tokens


@pytest.fixture
def entry(model, tmp_path):
    assert cached(model, tmp_path) == 0
    (path,) = tmp_path.iterdir()
    return path


def test_a_new_session_goes_back_as_far_as_the_old_one_could(model, tmp_path, monkeypatch):
    monkeypatch.setattr(history, "INTERVAL", 128)
    live, row = Session(model, None, tmp_path / "first"), some_tokens(160)
    whole = row + reply_to(live, row, 20)
    for shared, found in [(180, 180), (164, 164), (163, 159), (143, 143), (142, 128)]:
        folder = shutil.copytree(tmp_path / "first", tmp_path / f"shared {shared}")
        assert cached(model, folder, [*whole[:shared], ([*whole, 0][shared] + 1) % 64]) == found


def test_files_and_the_folder_are_private(model, tmp_path):
    before = os.umask(0)
    try:
        (live := Session(model, None, tmp_path / "new")).generate(ROW, max_tokens=1)
        live.save(tmp_path / "saved")
    finally:
        os.umask(before)
    paths = [tmp_path / "new", *(tmp_path / "new").iterdir(), tmp_path / "saved"]
    assert [stat.S_IMODE(path.stat().st_mode) for path in paths] == [0o700, 0o600, 0o600]


def flipped(at):
    def damage(path):
        data = bytearray(path.read_bytes())
        data[at(data)] ^= 1
        path.write_bytes(data)

    return damage


def newer(path):
    timeline = cache_file.read(path, fingerprint := cache_file.peek(path)[1])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cache_file, "VERSION", "2")
        cache_file.write(path, timeline, fingerprint)


def from_mlx_lm(path):
    small_model()(mx.array([ROW]), cache := small_model().make_cache())
    save_prompt_cache(str(path), cache)


DAMAGE = {
    "a bit of data": (flipped(lambda data: len(data) // 2), "bytes have changed"),
    "a bit of the header": (flipped(lambda data: data.index(b'"spans"') + 1), "have changed"),
    "the header's length": (flipped(lambda _: 6), "damaged"),
    "cut short": (lambda path: os.truncate(path, path.stat().st_size - 1), "cut short"),
    "cut in the header": (lambda path: os.truncate(path, 20), "start is damaged"),
    "empty": (lambda path: os.truncate(path, 0), "start is damaged"),
    "text": (lambda path: path.write_text("Dear diary"), "not a file that a Session saved"),
    "mlx-lm's": (from_mlx_lm, "load_prompt_cache"),
    "newer": (newer, "version 2"),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_a_bad_file_is_skipped_with_a_warning_and_refused_by_load(model, entry, kind):
    damage, message = DAMAGE[kind]
    damage(entry)
    live = Session(model, None)
    live.generate(ROW[:3], max_tokens=0)
    with pytest.raises(dsv4_mlx.Error, match=message):
        live.load(entry)
    assert live.tokens == ROW[:3]
    with pytest.warns(CacheWarning, match=entry.name) as warned:
        assert cached(model, entry.parent) == 0
    assert len(warned) == 1
    assert cached(model, entry.parent) == 29


def change_weight(change):
    def apply(model):
        matrix = model.layers[1].ffn.experts.w1
        matrix.weight = change(matrix.weight)

    return apply


def adapt(model, scale=2.0):
    mx.random.seed(0)
    linear_to_lora_layers(model, 1, {"rank": 2, "scale": scale, "dropout": 0.0})
    return model.eval()


CHANGES = {
    "one weight": change_weight(lambda w: w.at[1, 77, 3].add(1e-3)),
    "every sign": change_weight(lambda w: -w),
    "experts swapped": change_weight(lambda w: w[::-1]),
    "adapter": adapt,
    "dtype": lambda model: setattr(model, "dtype", mx.bfloat16),
    "round_trips": lambda model: setattr(model, "round_trips", True),
    "config": lambda model: setattr(model, "config", replace(model.config, rope_theta=5e3)),
}


@pytest.mark.parametrize("kind", CHANGES)
def test_a_changed_model_uses_neither_the_file_nor_what_is_in_memory(model, entry, kind):
    live = Session(model, None, entry.parent)
    live.generate(ROW, max_tokens=1)
    assert live.stats.cached_tokens == 29
    CHANGES[kind](model)
    with pytest.raises(dsv4_mlx.Error, match=r"other weights, adapters.*dense_bits"):
        live.load(entry)
    with pytest.warns(CacheWarning, match="other weights"):
        live.generate(ROW, max_tokens=1)
    assert live.stats.cached_tokens == 0
    assert cached(small_model(), entry.parent) == 29


def test_an_adapter_is_known_by_its_weights_and_its_scale(tmp_path):
    assert [cached(adapt(small_model()), tmp_path) for _ in range(2)] == [0, 29]
    trained = adapt(small_model())
    trained.layers[2].attn.wkv.lora_b = trained.layers[2].attn.wkv.lora_b + 0.1
    for other in (trained, adapt(small_model(), scale=3.0)):
        with pytest.warns(CacheWarning, match="adapters"):
            assert cached(other, tmp_path) == 0


def test_each_steering_has_its_own_caches(model, entry):
    live, north = Session(model, None, entry.parent), np.arange(128.0)
    plain = reply_to(live, ROW, 3)
    for scale, found in [(-3, 0), (2, 0), (-3, 29)]:
        with dsv4_mlx.steer(model, north, scale):
            reply = reply_to(live, ROW, 3)
            assert (live.stats.cached_tokens, reply) == (found, cold(model, ROW, reply))
            assert cached(model, entry.parent) == 29
            with pytest.raises(dsv4_mlx.Error, match="other steering"):
                live.load(entry)
    assert (reply_to(live, ROW, 3), live.stats.cached_tokens) == (plain, 29)


def test_the_budget_evicts_the_least_recently_used_and_only_our_files(model, tmp_path):
    folder = tmp_path / "store"
    cached(model, folder, PROMPTS[0])
    (first,) = folder.iterdir()
    others = [folder / "model.safetensors", folder / "dsv4-notes.safetensors", tmp_path / "far"]
    for path in others:
        shutil.copy(first, path)
        os.utime(path, (0, 0))
    (link := folder / f"dsv4-{'0' * 32}.safetensors").symlink_to(others[-1])
    budget = int(2.5 * first.stat().st_size)
    order = [(1, 0), (0, 30), (2, 0), (0, 30), (2, 30), (1, 0)]
    assert [(n, cached(model, folder, PROMPTS[n], cache_bytes=budget)) for n, _ in order] == order
    assert len(set(folder.iterdir()) - {*others, link}) == 2
    assert all(path.exists() for path in [*others, link])
    with pytest.warns(CacheWarning, match="--cache-gb"):
        cached(model, folder, PROMPTS[3], cache_bytes=budget // 4)
    assert cached(model, folder, PROMPTS[1]) == 30


def test_a_conversation_s_earlier_turns_go_before_other_conversations(model, entry):
    live = Session(model, None, entry.parent, cache_bytes=4 * entry.stat().st_size)
    for length in range(30, 50, 4):
        live.generate(some_tokens(length, seed=1), max_tokens=1)
    assert len(list(entry.parent.iterdir())) < 6 and entry.exists()


@pytest.mark.parametrize("fails", ["a write", "the flush to disk"])
def test_a_full_disk_stops_nothing_and_loses_nothing(model, entry, monkeypatch, fails):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    live, held = Session(model, None, entry.parent), entry.read_bytes()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        if fails == "a write":
            resource.setrlimit(resource.RLIMIT_FSIZE, (len(held) // 2, limits[1]))
        else:
            monkeypatch.setattr(os, "fsync", full)
        with pytest.warns(CacheWarning, match="Make room") as warned:
            replies = [reply_to(live, prompt, 2) for prompt in PROMPTS[:2]]
        with pytest.raises(dsv4_mlx.Error, match="Cannot write"):
            live.save(entry)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert len(warned) == 1 and replies[1] == cold(model, PROMPTS[1], replies[1])
    assert list(entry.parent.iterdir()) == [entry] and entry.read_bytes() == held


# It shares the folder, with room for two entries, and is then killed half way through a save.
NEIGHBOUR = """
import os, signal, sys, warnings
import mlx.core as mx
from small_model import small_model, some_tokens
from dsv4_mlx import Session
from dsv4_mlx.errors import CacheWarning

warnings.simplefilter("error", CacheWarning)
model, folder, budget = small_model(), sys.argv[1], int(sys.argv[2])
print(flush=True)
for n in range(16):
    session = Session(model, None, folder, cache_bytes=budget)
    session.generate([n % 4, *some_tokens(30)], max_tokens=1)
print(flush=True)
input()

def killed(file, *contents, save=mx.save_safetensors):
    save(file, *contents)
    file.truncate(file.tell() // 2)
    os.kill(os.getpid(), signal.SIGKILL)

mx.save_safetensors = killed
Session(model, None, folder, cache_bytes=budget).generate([7, *some_tokens(30)], max_tokens=1)
"""


def test_two_processes_share_a_folder_and_one_killed_while_saving_loses_nothing(model, entry):
    folder, budget = entry.parent, int(2.5 * entry.stat().st_size)
    command = [sys.executable, "-c", NEIGHBOUR, str(folder), str(budget)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=Path(__file__).parents[1] / "support", **pipes) as neighbour:
        neighbour.stdout.readline()
        for n in range(12):
            assert cached(model, folder, PROMPTS[n % 3], cache_bytes=budget) in (0, 30)
        neighbour.stdout.readline()
        cached(model, folder, PROMPTS[0], cache_bytes=budget)
        before = {path: path.read_bytes() for path in folder.iterdir()}
        neighbour.communicate(b"\n", timeout=120)
    assert neighbour.returncode == -signal.SIGKILL
    assert 0 < sum(map(len, before.values())) <= budget
    assert all(path.read_bytes() == data for path, data in before.items())
    (partial,) = set(folder.iterdir()) - set(before)
    assert [cached(model, folder, PROMPTS[n]) for n in (0, 7)] == [30, 0]
    assert partial.exists(), "it could still be in use"
    os.utime(partial, (0, 0))
    cached(model, folder, PROMPTS[6])
    assert not partial.exists()


def test_the_folder_may_be_emptied_or_removed_at_any_time(model, entry):
    live = Session(model, None, entry.parent)
    live.generate(PROMPTS[0], max_tokens=1)
    shutil.rmtree(entry.parent)
    live.generate(ROW, max_tokens=1)
    assert (live.stats.cached_tokens, cached(model, entry.parent)) == (0, 29)


@pytest.mark.parametrize("length", [0, 1, 30])
def test_save_and_load(model, tmp_path, length):
    first, second, path = Session(model, None), Session(model, None), tmp_path / "my talk"
    if length:
        first.generate(ROW[:length], max_tokens=2)
    first.save(path)
    second.load(path)
    assert second.tokens == first.tokens
    reply = reply_to(second, prompt := [*first.tokens, 5], 2)
    assert (second.stats.cached_tokens, reply) == (len(prompt) - 1, cold(model, prompt, reply))
    for misuse in (second.load, second.save):
        with pytest.raises(dsv4_mlx.Error, match="No such file"):
            misuse(tmp_path / "absent" / "file")


def sample_session():
    model = small_model(True, sliding_window=8, num_hidden_layers=1, index_head_dim=64)
    live = Session(model, None)
    live.generate(ROW[:6], max_tokens=0)
    return live


def test_a_file_of_version_1_still_loads_and_is_what_is_written(tmp_path):
    (now := sample_session()).save(tmp_path / "now.safetensors")
    then = Session(now.model, None)
    then.load(SAMPLE)
    assert reply_to(then, ROW[:8], 3) == reply_to(now, ROW[:8], 3)
    assert then.stats.cached_tokens == 6

    def form(path):
        arrays, metadata = mx.load(str(path), return_metadata=True)
        return {k: (a.shape, a.dtype) for k, a in arrays.items()}, metadata | {"checksum": ""}

    assert form(tmp_path / "now.safetensors") == form(SAMPLE)
