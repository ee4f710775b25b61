"""A file that changes under a streamed model gives an error, and never a wrong token."""

import errno
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import numpy as np
import pytest
import streamed
from scripted import running
from small_model import References
from streamed import load_model, tokens

import dsv4_mlx
from dsv4_mlx import Error, Session
from dsv4_mlx import cache as caches
from dsv4_mlx.streaming.jobs import Batch


def cut(path):
    os.truncate(path, path.stat().st_size // 2)


def overwrite(path):
    path.write_bytes(bytes(path.stat().st_size))


def replace_keeping_its_date(path):
    overwrite(other := shutil.copy2(path, path.with_suffix(".new")))
    shutil.copystat(path, other)
    os.replace(other, path)


@pytest.fixture
def copy(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "model")


def shards(folder):
    return list(folder.glob("*.safetensors"))


@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        (cut, "cut short"),
        (overwrite, "changed or replaced"),
        (replace_keeping_its_date, "changed or replaced"),
        (os.unlink, "Reconnect the disk"),
    ],
)
def test_the_cache_goes_on_once_the_file_is_back(folder, copy, resident, harm, cause):
    model = streamed.load(copy, 2)
    got, want = model.make_cache(), resident.make_cache()
    mx.eval(model(tokens(2), got), resident(tokens(2), want))
    for shard in shards(copy):
        harm(shard)
    for count in (1, 3):
        with pytest.raises(Error, match=cause) as raised:
            model(tokens(count), got)
    assert str(copy) in str(raised.value) and caches.tokens_of(got) == caches.tokens_of(want)
    shutil.copytree(folder, copy, dirs_exist_ok=True)
    assert streamed.same(model(tokens(1), got), resident(tokens(1), want))


@pytest.mark.parametrize("count", [1, 64], ids=["step", "sweep"])
@pytest.mark.parametrize("fault", ["unplugged", "cut", "interrupted"])
def test_a_fault_in_the_middle_of_a_pass(folder, resident, short_sweeps, monkeypatch, fault, count):
    model, preadv, wait, calls = streamed.load(folder, 34), os.preadv, Batch.wait, iter(range(999))

    def failing(descriptor, buffers, offset):
        if next(calls) < (14 if count == 1 else 150):
            return preadv(descriptor, buffers, offset)
        np.asarray(buffers[0])[:] = 0x55
        if fault == "cut":
            return 0
        raise OSError(errno.EIO, os.strerror(errno.EIO))

    def interrupted(batch):
        if next(calls) == 2:
            raise KeyboardInterrupt
        wait(batch)

    cache = model.make_cache()
    with monkeypatch.context() as patch:
        patch.setattr(
            *((Batch, "wait", interrupted) if fault[0] == "i" else (os, "preadv", failing))
        )
        with pytest.raises((Error, KeyboardInterrupt)):
            model(tokens(count), cache)
    assert not cache[0].offset
    assert streamed.same(model(tokens(4), cache), resident(tokens(4), resident.make_cache()))


@pytest.mark.parametrize("launch", range(4))
def test_after_ctrl_c_at_a_launch_another_thread_goes_on(folder, resident, monkeypatch, launch):
    model, async_eval, calls = streamed.load(folder, 8), mx.async_eval, iter(range(99))
    if model.backend.target is None:
        model.backend = References()
        monkeypatch.setattr(mx, "compile", lambda function: function)

    def interrupted(*arrays):
        if next(calls, None) == launch:
            raise KeyboardInterrupt
        async_eval(*arrays)

    want = streamed.read_in_turns(resident, [1])
    monkeypatch.setattr(mx, "async_eval", interrupted)
    with pytest.raises(KeyboardInterrupt):
        model(tokens(1, seed=5), model.make_cache())
    with ThreadPoolExecutor(1) as other:
        got = other.submit(streamed.read_in_turns, model, [1]).result()
    assert np.allclose(got, want, atol=1e-4)


@pytest.mark.parametrize("draft", [False, True])
def test_a_session_keeps_its_conversation(copy, resident, tmp_path, draft):
    prompt, session = [5, 6, 7], Session(streamed.load(copy, 2), None, draft=draft)
    (want := Session(resident, None)).generate(prompt, max_tokens=6)
    pieces = session.stream(prompt, max_tokens=6)
    seen = prompt + next(pieces).tokens
    copy.rename(tmp_path / "unplugged")
    with pytest.raises(Error, match="Reconnect the disk"):
        for piece in pieces:
            seen += piece.tokens
    assert session.tokens == seen == want.tokens[: len(seen)]
    (tmp_path / "unplugged").rename(copy)
    assert session.fork().tokens == seen
    session.generate(seen, max_tokens=9 - len(seen))
    assert session.tokens == want.tokens and session.stats.cached_tokens == len(seen) - 1


def test_v41_s_tables_are_checked_before_their_pages_are_touched(v41, tmp_path):
    copy = shutil.copytree(v41, tmp_path / "v41")
    model = load_model(copy)
    for shard in shards(copy):
        os.truncate(shard, 0)
    with pytest.raises(Error, match=r"cut short.*Engram"):
        model(tokens(1))


def test_the_server_names_the_fault_and_goes_on(copy, tmp_path):
    def ask():
        body = {"prompt": "Hi", "max_tokens": 2, "temperature": 0}
        return server.ask("/v1/completions", body)

    model, tokenizer = dsv4_mlx.load(copy, expert_cache_gb=6e-5)
    with running(Session(model, tokenizer)) as server:
        _, first = ask()
        copy.rename(tmp_path / "unplugged")
        status, answer = ask()
        assert status >= 400 and "Reconnect the disk" in answer["error"]["message"]
        (tmp_path / "unplugged").rename(copy)
        assert ask()[1]["choices"] == first["choices"]
