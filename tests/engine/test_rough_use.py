"""Sessions under rough but ordinary use."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from session_tools import cold, reply_to
from small_model import small_model, small_model_41, some_tokens

from dsv4_mlx import Error, Session
from dsv4_mlx.cache import history
from dsv4_mlx.errors import CacheWarning

PROMPT = some_tokens(30)


def flip(norm):
    norm.weight *= -1


def clear(norm):
    norm.weight[:] = 0


@pytest.mark.parametrize("edit", [flip, clear])
def test_an_edit_in_place_is_noticed_in_memory_and_on_disk(edit, tmp_path):
    model = small_model()
    session = Session(model, None, tmp_path)
    reply_to(session, PROMPT[:5], 1)
    edit(model.layers[0].attn_norm)
    with pytest.warns(CacheWarning, match="other weights"):
        reply = reply_to(session, PROMPT, 3)
    assert session.stats.cached_tokens == 0 and reply == cold(model, PROMPT, reply)

    untouched = small_model()
    later = Session(untouched, None, tmp_path)
    reply = reply_to(later, PROMPT, 3)
    assert later.stats.cached_tokens <= 5 and reply == cold(untouched, PROMPT, reply)


def test_a_session_needs_a_tokenizer_or_none():
    with pytest.raises(Error, match="tokenizer, not 'x'"):
        Session(small_model(), "x")


@pytest.mark.parametrize("drafting", [False, True])
def test_a_fork_or_a_save_between_two_pieces_has_every_token(drafting, tmp_path):
    model = small_model(mtp=drafting)
    session, loaded, reply = Session(model, None), Session(model, None), []
    for piece in session.stream(PROMPT, max_tokens=5):
        reply += piece.tokens
        session.save(tmp_path / "saved")
        loaded.load(tmp_path / "saved")
        assert session.fork().tokens == loaded.tokens == session.tokens == PROMPT + reply
    assert reply == cold(model, PROMPT, reply)


ABANDONED = """
import sys
from small_model import small_model, some_tokens
from dsv4_mlx import Session

session = Session(small_model(), None, sys.argv[1])
pieces = session.stream(some_tokens(30))
for piece in pieces:
    break
"""


def test_a_script_that_ends_in_mid_stream_is_quiet_and_stores_its_cache(tmp_path):
    support = Path(__file__).parents[1] / "support"
    command = [sys.executable, "-c", ABANDONED, str(tmp_path)]
    done = subprocess.run(command, cwd=support, capture_output=True, text=True)
    assert done.returncode == 0 and "Traceback" not in done.stderr
    later = Session(small_model(), None, tmp_path)
    reply_to(later, PROMPT, 1)
    assert later.stats.cached_tokens == len(PROMPT) - 1


def test_files_dated_in_the_future_do_not_push_out_a_new_cache(tmp_path):
    model = small_model()
    for seed in (1, 2):
        reply_to(Session(model, None, tmp_path), [seed, *PROMPT], 1)
    for path in tmp_path.iterdir():
        os.utime(path, (time.time() + 1e6,) * 2)
    budget = int(1.1 * sum(path.stat().st_size for path in tmp_path.iterdir()))
    for cached in (0, len(PROMPT)):
        session = Session(model, None, tmp_path, cache_bytes=budget)
        reply_to(session, [3, *PROMPT], 1)
        assert session.stats.cached_tokens == cached


def test_v41_does_not_count_as_cached_the_tokens_that_it_reads_again(monkeypatch):
    monkeypatch.setattr(history, "INTERVAL", 128)
    model, prompt, read = small_model_41(), some_tokens(300), []
    session, host_inputs = Session(model, None), model.host_inputs
    reply_to(session, prompt, 1)
    monkeypatch.setattr(
        model, "host_inputs", lambda ids, *rest: read.append(ids.size) or host_inputs(ids, *rest)
    )
    session.generate([*prompt[:270], 1, 2, 3], max_tokens=0)
    assert session.stats.cached_tokens == 128 == 273 - sum(read)
