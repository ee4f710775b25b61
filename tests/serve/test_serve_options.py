"""Log probabilities, choices, penalties and timings, over HTTP and against the model itself."""

import math

import mlx.core as mx
import numpy as np
import openai.types
import pytest
from prometheus_client.parser import text_string_to_metric_families
from scripted import (
    CHAT,
    COMPLETIONS,
    QUESTION,
    RESPONSES,
    ROUTES,
    ScriptedSession,
    demo_tokenizer,
    ids_of,
    request_for,
    running,
    text_of,
)
from scripted_agent import tiny_model

import dsv4_mlx
from dsv4_mlx.text.chat import encode_chat

TEXT = "Rain in 北京."


@pytest.fixture(scope="module")
def server():
    session = dsv4_mlx.Session(tiny_model(), demo_tokenizer())
    with running(session, thinking=False, max_tokens=3, max_concurrency=3) as started:
        yield started


def ask(server, path, **body):
    status, reply = server.ask(path, request_for(path) | body)
    assert status == 200, reply
    return reply


def logprobs_after(ids):
    logits = tiny_model()(mx.array([ids]))[0]
    return np.array(logits - mx.logsumexp(logits, -1, keepdims=True))


def test_echoed_prompts_have_the_model_s_log_probabilities(server):
    prompts = [ids_of(TEXT), ids_of("It was a fine morning")]
    reply = ask(server, COMPLETIONS, prompt=prompts, echo=True, logprobs=2, max_tokens=1)
    assert reply["usage"]["prompt_tokens"] == sum(map(len, prompts))
    for n, (prompt, choice) in enumerate(zip(prompts, reply["choices"], strict=True)):
        want, got = logprobs_after(prompt), choice["logprobs"]
        assert choice["index"] == n and choice["text"].startswith(demo_tokenizer().decode(prompt))
        assert got["token_logprobs"][0] is got["top_logprobs"][0] is None
        chosen = want[np.arange(len(prompt)), [*prompt[1:], want[-1].argmax()]]
        assert np.allclose(got["token_logprobs"][1:], chosen, atol=1e-3)
        best = [sorted(top.values())[-2:] for top in got["top_logprobs"][1:]]
        assert np.allclose(best, np.sort(want)[:, -2:], atol=1e-3)


def test_a_text_is_scored_without_a_reply_and_without_the_bos_that_was_added(server):
    reply = ask(server, COMPLETIONS, prompt=TEXT, echo=True, logprobs=0, max_tokens=0)
    openai.types.Completion.model_validate(reply)
    (choice,), ids = reply["choices"], ids_of(TEXT)
    assert (choice["text"], reply["usage"]["completion_tokens"]) == (TEXT, 0)
    got, want = choice["logprobs"], logprobs_after([0, *ids])[np.arange(len(ids)), ids]
    assert np.allclose(got["token_logprobs"], want, atol=1e-3)
    assert "bytes:\\xe5" in got["tokens"]
    for token, offset in zip(got["tokens"], got["text_offset"], strict=True):
        assert token.startswith("bytes:") or TEXT.startswith(token, offset)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", [CHAT, RESPONSES])
def test_a_reply_s_log_probabilities(server, path, stream):
    reply = ask(server, path, top_logprobs=2, stream=stream)
    if path == CHAT:
        parts = [body["choices"][0]["logprobs"] for body in (reply if stream else [reply])]
        entries = [entry for part in parts if part for entry in part["content"]]
    elif stream:
        entries = [e for body in reply if "delta" in body for e in body["logprobs"]]
    else:
        entries = reply["output"][0]["content"][0]["logprobs"]
    ids = encode_chat(demo_tokenizer(), [QUESTION], enable_thinking=False)
    assert len(entries) == 3
    for entry in entries:
        want = logprobs_after(ids)[-1]
        ids.append(int(want.argmax()))
        got = [entry["logprob"], *(top["logprob"] for top in entry["top_logprobs"])]
        assert np.allclose(got, np.sort(want)[[-1, -1, -2]], atol=1e-3)
    spelled = bytes(byte for entry in entries for byte in entry["bytes"])
    assert spelled.decode(errors="replace") == text_of(path, reply)


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
def test_each_of_n_choices_is_the_reply_to_its_seed(server, path):
    alone = [ask(server, path, temperature=2, seed=5 + n) for n in range(4)]
    want = [text_of(path, reply) for reply in alone]
    whole = ask(server, path, temperature=2, seed=5, n=4)
    assert [text_of(path, {"choices": [choice]}) for choice in whole["choices"]] == want
    assert len(set(want)) == 4
    assert whole["usage"]["total_tokens"] == alone[0]["usage"]["prompt_tokens"] + 4 * 3
    chunks = ask(server, path, temperature=2, seed=5, n=4, stream=True)
    own = [[chunk for chunk in chunks if chunk["choices"][0]["index"] == n] for n in range(4)]
    assert [text_of(path, some) for some in own] == want
    assert len({chunk["id"] for chunk in chunks}) == 1
    assert [chunk for chunk in chunks if chunk["usage"]] == chunks[-1:]


def test_a_stop_string_ends_only_its_own_choice():
    replies = iter(["One. Two. Three. Four.", "Five and six and seven"])
    with running(ScriptedSession(lambda _: next(replies)), thinking=False) as server:
        choices = ask(server, CHAT, n=2, stop=".")["choices"]
    assert [c["message"]["content"] for c in choices] == ["One", "Five and six and seven"]


def test_logit_bias_and_the_penalties(server):
    (the,), (of,) = ids_of(" the"), ids_of(" of")
    bias = {"logit_bias": {str(the): 100}}
    assert text_of(CHAT, ask(server, CHAT, **bias)) == " the the the"
    # Two tokens far ahead of the rest, and the first a little ahead when it would come again.
    after = logprobs_after([0, the])[-1]
    bias = {"logit_bias": {str(the): 80 - float(after[the]), str(of): 79.5 - float(after[of])}}
    first = {"prompt": [0, the], "max_tokens": 1}
    assert text_of(COMPLETIONS, ask(server, COMPLETIONS, **first, **bias)) == " the"
    # Only the repetition penalty counts the prompt.
    for penalty, want in [("presence", " the"), ("frequency", " the"), ("repetition", " of")]:
        reply = ask(server, COMPLETIONS, **first, **bias, **{f"{penalty}_penalty": 2})
        assert text_of(COMPLETIONS, reply) == want


@pytest.mark.parametrize("path", ROUTES)
def test_timings_and_a_prompt_that_is_only_read(server, path):
    length = "max_output_tokens" if path == RESPONSES else "max_tokens"
    body = request_for(path, f"{path} asks")
    read = ask(server, path, **body, **{length: 0})["timings"]
    last = ask(server, path, **body, stream=True)
    last = next(e for e in (body.get("response", body) for body in last) if "timings" in e)
    timings = last["timings"]
    assert (read["predicted_n"], timings["predicted_n"], timings["prompt_n"]) == (0, 3, 1)
    assert timings["cache_n"] + 1 == read["cache_n"] + read["prompt_n"]
    # The first token's time is the prompt's.
    assert math.isclose(
        timings["predicted_per_token_ms"] * 2, timings["predicted_ms"], abs_tol=0.01
    )


def test_metrics_count_what_was_served(server):
    def metrics():
        text = server.open("/metrics").getresponse().read().decode()
        return {s.name: s.value for f in text_string_to_metric_families(text) for s in f.samples}

    before, usage = metrics(), ask(server, CHAT)["usage"]
    grown = {name: value - before[name] for name, value in metrics().items()}
    assert grown["dsv4_generated_tokens_total"] == usage["completion_tokens"]
    assert grown["dsv4_prompt_tokens_total"] == usage["prompt_tokens"]
    assert grown["dsv4_replies_total"] == grown["dsv4_time_to_first_token_seconds_count"] == 1
    assert before["dsv4_replies_running"] == 0 < before["dsv4_memory_bytes"]
