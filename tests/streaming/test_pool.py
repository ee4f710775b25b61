"""What is read, what is kept, and when."""

import json
import os
import shutil
import threading
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest
import streamed
from small_model import References
from streamed import EXPERT_BYTES, tokens

from dsv4_mlx.checkpoint.tensors import Tensor
from dsv4_mlx.ops.split_experts import EarlyExperts
from dsv4_mlx.streaming.experts import Begun
from dsv4_mlx.streaming.files import File, huge_pages
from dsv4_mlx.streaming.store import ExpertStore
from dsv4_mlx.streaming.usage import HALF_LIFE, Usage

SAMPLE = Path(__file__).parents[1] / "samples" / "experts-v1.json"


def kept(store, layer):
    return np.flatnonzero(store.pools[layer].find(layer, np.arange(streamed.EXPERTS)) >= 0).tolist()


def use(store, layer, *experts):
    store.begin_pass(1)
    store.bring(layer, store.note(layer, np.array([experts])))


def test_a_short_turn_reads_only_what_it_misses(folder):
    model = streamed.load(folder, 40)
    mx.eval(model(tokens(3)))
    first = model.streaming.counters()
    assert first.bytes_read == first.misses * EXPERT_BYTES and 6 <= first.misses <= 18
    mx.eval(model(tokens(3)))
    again = model.streaming.counters() - first
    assert (again.hits, again.misses, again.bytes_read) == (first.misses, 0, 0)


def test_a_sweep_leaves_no_slot_empty(folder, short_sweeps):
    model = streamed.load(folder, 2 * streamed.EXPERTS)
    model(tokens(40), model.make_cache())
    assert [len(kept(model.streaming.store, layer)) for layer in range(3)] == [0, 16, 16]


def test_the_experts_used_most_of_late_are_kept(folder):
    store = streamed.load(folder, 4).streaming.store
    for _ in range(5):
        use(store, 1, 0, 1)
    for expert in range(2, 12, 2):
        use(store, 1, expert, expert + 1)
    assert kept(store, 1) == [0, 1, 10, 11]
    for _ in range(5):
        store.begin_pass(HALF_LIFE)
    use(store, 1, 2, 3)
    use(store, 1, 4, 5)
    assert kept(store, 1) == [2, 3, 4, 5]


def test_the_next_run_starts_with_the_same_experts(folder):
    store = streamed.load(folder, 4).streaming.store
    use(store, 1, 3, 7)
    use(store, 2, 5, 9)
    del store
    store = streamed.load(folder, 4).streaming.store
    assert [kept(store, layer) for layer in range(3)] == [[], [3, 7], [5, 9]]
    assert store.counters.misses == 0


def test_a_saved_set_of_version_1_loads(tmp_path):
    path = shutil.copy(SAMPLE, tmp_path / "saved.json")
    assert Usage(2, 3, path).scores.tolist() == [[0, 1.5, 0], [2, 0, 0.25]]
    assert not Usage(3, 3, path).scores.any()


@pytest.mark.parametrize("text", ["", "[]", '{"version": 1, "scores": [[NaN]]}', "\0\xff"])
def test_a_damaged_saved_set_is_a_cold_start(tmp_path, text):
    (path := tmp_path / "saved.json").write_text(text)
    usage = Usage(1, 1, path)
    assert usage.scores.tolist() == [[0]]
    usage.note(0, np.array([1]), 1)
    usage.save()
    assert json.loads(path.read_text()) == {"version": 1, "scores": [[1]]}


def test_a_hashed_layer_is_read_before_the_pass_and_in_parallel(folder, monkeypatch):
    model, read_into = streamed.load(folder, 8), File.read_into
    together, embedded = threading.Barrier(12, timeout=60), model.embed_tokens
    waiting = threading.Semaphore(12)  # Two experts, each three matrices with their scales.

    def read(*arguments, **options):
        if waiting.acquire(blocking=False):
            together.wait()
        read_into(*arguments, **options)

    def embed(step):
        assert list(model.streaming.store._loads) == [0]
        return embedded(step)

    monkeypatch.setattr(File, "read_into", read)
    monkeypatch.setattr(model, "embed_tokens", embed, raising=False)
    mx.eval(model(tokens(1), model.make_cache()))
    assert model.streaming.counters().misses == 6


def test_a_step_starts_on_its_hits_before_it_waits_for_its_misses(folder, monkeypatch):
    model, events, bring = streamed.load(folder, 8), [], ExpertStore.bring

    class Noting(References):
        def run(self, op, *args):
            if isinstance(op, EarlyExperts):
                early, found = super().run(op, *args)
                launches[id(early)] = early
                return early, found
            return super().run(op, *args)

    def launch(*arrays):
        if isinstance(begun := arrays[0], Begun) and id(begun.early) in launches:
            events.append(int((begun.found >= 0).sum()))
        mx.eval(arrays)

    launches, model.backend = {}, Noting()
    monkeypatch.setattr(mx, "compile", lambda function: function)
    monkeypatch.setattr(mx, "async_eval", launch)
    monkeypatch.setattr(ExpertStore, "bring", lambda *args: (events.append("read"), bring(*args)))
    for _ in range(2):
        model(tokens(1), model.make_cache())
    assert events == [0, "read"] * 3 + [2, "read"] * 3


@pytest.mark.parametrize(
    ("offset", "skew", "direct"), [(8192, 0, True), (32, 0, False), (0, 16, False)]
)
def test_the_disk_gets_only_aligned_reads_and_those_need_no_copy(
    tmp_path, monkeypatch, offset, skew, direct
):
    (tmp_path / "data").write_bytes(data := np.random.RandomState(0).bytes(1 << 16))
    file, reads = File(tmp_path / "data", [Tensor("", "U8", (1 << 16,), 1 << 16, "data")]), []
    into, preadv = huge_pages(1)[skew : skew + 8192], os.preadv

    def noted(descriptor, buffers, at):
        reads.append((np.asarray(buffers[0]).ctypes.data, len(buffers[0]), at))
        return preadv(descriptor, buffers, at)

    monkeypatch.setattr(os, "preadv", noted)
    file.read_into(into, offset)
    assert into.tobytes() == data[offset : offset + 8192] and not np.any(np.array(reads) % 4096)
    assert (reads[0][0] == into.ctypes.data) == direct
