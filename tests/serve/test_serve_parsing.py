"""The model's tokens as reasoning, text and tool calls, however they are split."""

import itertools
import json
import random
import re

import pytest
from dialogue import APIS
from scripted import (
    ARGUMENTS,
    CHAT,
    MESSAGES,
    RESPONSES,
    call_text,
    demo_tokenizer,
    ids_of,
    request_for,
    settings,
)

from dsv4_mlx.serve.answers import answers
from dsv4_mlx.serve.own_replies import OwnReplies
from dsv4_mlx.serve.work import Output
from dsv4_mlx.text.releases import DSML, END_THINK, PREVIEW, V41

CALL = call_text()
QUOTED = f"It ends with {END_THINK}, or{CALL}"


def byte_ids(text):
    """One token for each byte, so that a control token's spelling is only text."""
    backend = demo_tokenizer().backend_tokenizer
    words = backend.pre_tokenizer.pre_tokenize_str(text)
    return [backend.token_to_id(byte) for word, _ in words for byte in word]


def splits(text):
    """The usual tokens, single bytes, and some seeded ways between."""
    yield ids_of(text)
    units, rng = re.findall(f"{DSML}|{END_THINK}|.", text, re.DOTALL), random.Random(0)
    yield [n for unit in units for n in (ids_of if len(unit) > 1 else byte_ids)(unit)]
    for _ in range(3):
        cuts = [0, *sorted(rng.sample(range(len(units)), len(units) // 4)), len(units)]
        spans = itertools.pairwise(cuts)
        yield [n for start, end in spans for n in ids_of("".join(units[start:end]))]


def sent(path, tokens, finish="stop", size=1, **more):
    """The body of the reply, when the model gives `size` tokens at a time."""
    body = request_for(path, **{"tools": True} | more)
    (answer,), text = answers(APIS[path], OwnReplies(), body, demo_tokenizer(), settings()), ""
    for at in range(0, len(tokens) or 1, size):
        reason = finish if at + size >= len(tokens) else None
        if not answer.finished:
            text += answer.push(Output("", tokens[at : at + size], 9, 0, reason))
    assert answer.finished
    return text


def parsed(tokens, finish="stop", size=1, stream=False, **more):
    """Reasoning, text, each call's arguments as JSON text, and why it ended."""
    text = sent(CHAT, tokens, finish, size, stream=stream, **more)
    bodies = re.findall(r"^data: (\{.*)$", text, re.MULTILINE) if stream else [text]
    choices = [json.loads(body)["choices"][0] for body in bodies]
    reasoning, content, calls = "", "", {}
    for part in (choice["delta" if stream else "message"] for choice in choices):
        reasoning += part.get("reasoning_content") or ""
        content += part.get("content") or ""
        for n, call in enumerate(part.get("tool_calls") or ()):
            index = call.get("index", n)
            calls[index] = calls.get(index, "") + call["function"]["arguments"]
    return reasoning, content, list(calls.values()), choices[-1]["finish_reason"]


SAMPLES = {
    "text": ("雨?</think>No 🌂 a<b </c> <", "雨?", "No 🌂 a<b </c> <", []),
    "only reasoning": ("Hm </thin", "Hm </thin", "", []),
    "call": (f"Hm.</think>Wait.{CALL}", "Hm.", "Wait.", [ARGUMENTS]),
    "v4.1 tags": (f"Hm.</think>{call_text(V41, count=2)}", "Hm.", "", [ARGUMENTS] * 2),
    "call in unclosed reasoning": (f"Hm.{CALL}", "Hm.", "", [ARGUMENTS]),
    "reasoning closed after the call": (f"Hm.{CALL}</think>", f"Hm.{CALL}", "", []),
    "two blocks": (f"</think>{CALL}{CALL}", "", "", [ARGUMENTS] * 2),
    "no block": (re.sub("</?｜DSML｜tool_calls>\n?", "", f"</think>{CALL}"), "", "", [ARGUMENTS]),
    "unclosed value": (
        "</think>" + CALL.replace(f"2]</{PREVIEW.parameter}>", "2]"),
        *("", "", [ARGUMENTS]),
    ),
    "bad JSON": (f"</think>{call_text(days='[1,')}", "", "", [ARGUMENTS | {"days": "[1,"}]),
    "JSON that adds a key": (
        "</think>" + call_text(days='1, "x": 2'),
        *("", "", [ARGUMENTS | {"days": '1, "x": 2'}]),
    ),
    "marks in a value": (
        "</think>" + CALL.replace("<b>", f"\\{END_THINK}{DSML}\t"),
        *("", "", [ARGUMENTS | {"city": f'Zürich "北"\n\\{END_THINK}{DSML}\t'}]),
    ),
    "no arguments": (
        f'</think><{PREVIEW.calls}><{PREVIEW.invoke} name="weather"></{PREVIEW.invoke}>',
        *("", "", [{}]),
    ),
}


@pytest.mark.parametrize("name", SAMPLES)
def test_every_split_gives_the_same_reply(name):
    text, reasoning, content, calls = SAMPLES[name]
    want = parsed(ids_of(text))
    assert want[:2] == (reasoning, content)
    assert list(map(json.loads, want[2])) == calls
    assert want[3] == ("tool_calls" if calls else "stop")
    for tokens in splits(text):
        for size, stream in ((1, True), (5, True), (1000, False)):
            assert parsed(tokens, size=size, stream=stream) == want


@pytest.mark.parametrize("finish", ["length", "stop"])
@pytest.mark.parametrize("release", [PREVIEW, V41], ids=lambda r: r.name)
def test_a_call_cut_at_any_token_is_never_offered_as_whole(release, finish):
    tokens = ids_of(f"Hm.</think>Wait.{call_text(release)}")
    first_tag = tokens.index(*ids_of(DSML))
    for count in range(first_tag + 1, len(tokens)):
        reasoning, content, calls, reason = parsed(tokens[:count], finish)
        assert (reasoning, content.rstrip()) == ("Hm.", "Wait.")
        whole = f"</{release.invoke}>" in demo_tokenizer().decode(tokens[:count])
        assert reason == ("tool_calls" if whole and finish == "stop" else "length")
        if whole:
            assert list(map(json.loads, calls)) == [ARGUMENTS]


@pytest.mark.parametrize("finish", ["length", "stop"])
def test_the_other_apis_report_a_cut_call_too(finish):
    tokens = ids_of(CALL[: CALL.index("北")])
    assert json.loads(sent(MESSAGES, tokens, finish))["stop_reason"] == "max_tokens"
    response = json.loads(sent(RESPONSES, tokens, finish))
    assert response["status"] == response["output"][-1]["status"] == "incomplete"


def test_marks_that_the_model_only_spells_are_text():
    tokens = [*byte_ids(QUOTED), *ids_of(END_THINK), *byte_ids(QUOTED)]
    assert parsed(tokens) == (QUOTED, QUOTED, [], "stop")
    # Nor can it write what stands for the real tokens inside the server.
    forged = parsed(ids_of("a\ufdd1b" + CALL.replace(DSML, "\ufdd0")))
    assert forged[1:] == ("", [], "stop")


def test_without_tools_a_call_is_text():
    assert parsed(ids_of(f"</think>So{CALL}"), tools=False) == ("", f"So{CALL}", [], "stop")


def test_stop_strings_end_only_the_answer():
    tokens = ids_of(f"Zürich.</think>Wait.{CALL}")
    assert parsed(tokens, stop="Zür") == parsed(tokens)
    for tokens in splits("Hm.</think>one 北京 two"):
        assert parsed(tokens, size=3, stream=True, stop="京 t") == ("Hm.", "one 北", [], "stop")


def test_one_call_is_the_last_when_parallel_calls_are_off():
    tokens = ids_of(f"</think>{call_text(count=3)}")
    _, _, calls, reason = parsed(tokens, size=7, parallel_tool_calls=False)
    assert (list(map(json.loads, calls)), reason) == ([ARGUMENTS], "tool_calls")


def test_any_mixture_of_tags_gives_whole_json_or_says_it_was_cut():
    words = [*re.findall(r"<[^<>]*>", CALL), END_THINK, DSML, "<", '"', "\\", "\n", "1", "é", " "]
    rng, reasons = random.Random(1), set()
    for _ in range(150):
        tokens = ids_of("".join(rng.choices(words, k=rng.randrange(25))))
        _, _, calls, reason = whole = parsed(tokens, size=1000)
        assert parsed(tokens, stream=True) == whole
        reasons.add(reason)
        if reason != "length":
            assert all(isinstance(json.loads(call), dict) for call in calls)
    assert reasons == {"stop", "length", "tool_calls"}
