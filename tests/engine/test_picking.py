"""`Session`'s logits processors, custom samplers and log probabilities."""

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.generate import generate_step
from mlx_lm.sample_utils import make_logits_processors, make_sampler
from session_tools import cold, reply_to
from small_model import one_layer_model, some_tokens

from dsv4_mlx import Error, Session
from dsv4_mlx.engine.penalties import penalties

PROMPT = some_tokens(7)


@pytest.fixture(scope="module")
def model():
    return one_layer_model(mtp=True)


@pytest.fixture(params=[False, True], ids=["plain", "drafting"])
def session(model, request):
    return Session(model, None, draft=request.param)


def test_log_probabilities_are_the_model_s_own(session):
    pieces = list(session.stream(PROMPT, max_tokens=6, temp=2.0, top_k=9, seed=1, logprobs=3))
    reply = session.tokens[len(PROMPT) :]
    logits = session.model(mx.array([session.tokens[:-1]]))[0, len(PROMPT) - 1 :]
    want = np.array(logits - mx.logsumexp(logits, -1, keepdims=True))
    assert session.logprobs == [each for piece in pieces for each in piece.logprobs]
    assert [each.token for each in session.logprobs] == reply
    for got, row in zip(session.logprobs, want, strict=True):
        assert got.logprob == pytest.approx(row[got.token], abs=1e-4)
        assert list(got.top) == np.argsort(-row)[:3].tolist()
        assert np.allclose(list(got.top.values()), np.sort(row)[::-1][:3], atol=1e-4)
    reply_to(session, PROMPT, 1)
    assert session.logprobs == []


def test_a_processor_sees_each_prefix_once(session):
    seen = []

    def count_up(tokens, logits):
        seen.append(tokens.tolist())
        return mx.where(mx.arange(64) == len(seen), logits, -mx.inf)

    assert reply_to(session, PROMPT, 5, logits_processors=[count_up]) == [1, 2, 3, 4, 5]
    assert seen == [PROMPT + list(range(1, n + 1)) for n in range(5)]


def test_mlx_lm_s_processors_and_samplers_work_as_they_do_there(session):
    options = {
        "logits_processors": make_logits_processors({3: 2.5}, 1.8, repetition_context_size=1),
        "sampler": make_sampler(temp=0),
    }
    theirs = [t for t, _ in generate_step(mx.array(PROMPT), session.model, max_tokens=8, **options)]
    assert reply_to(session, PROMPT, 8, **options) == theirs != cold(session.model, PROMPT, theirs)


def test_the_penalties_are_openai_s():
    logits = mx.array([[2.0, -2.0, 1.0, 1.0]])
    for processor in penalties(2, {3: -0.5}, 2, presence_penalty=0.25, frequency_penalty=0.125):
        logits = processor(mx.array([0, 1, 2] + [2] * 30), logits)
    assert logits.tolist() == [[1.0, -4.0, 0.5 - 0.25 - 31 * 0.125, 0.5]]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"logprobs": 21}, "logprobs is 21"),
        ({"logprobs": True}, "logprobs is True"),
        ({"sampler": 3}, "sampler is 3"),
        ({"sampler": lambda _: 3}, "sampler returned 3"),
        ({"sampler": lambda _: mx.array([64])}, "sampler returned 64"),
        ({"logits_processors": len}, "list of functions"),
        ({"logits_processors": [lambda *_: None]}, "processor returned None"),
        ({"logits_processors": [lambda _, x: x - mx.inf]}, "ruled out every token"),
        ({"logits_processors": [lambda _, x: x * mx.nan]}, "ruled out every token"),
        ({"schema": {}}, "needs a tokenizer"),
    ],
)
def test_a_bad_option_is_named_and_spoils_nothing(session, options, cause):
    with pytest.raises(Error, match=cause):
        reply_to(session, PROMPT, 3, **options)
    reply = reply_to(session, PROMPT, 2)
    assert reply == cold(session.model, PROMPT, reply)
