"""What a client gets: each API's reply, against the types of the official SDKs."""

import functools
import json

import anthropic.types
import openai.types.chat
import openai.types.responses
import pydantic
import pytest
from dialogue import APIS, Dialogue, events_in, user
from replies import BAD, CUT, LS, ROWS, TOOLS, block, invoke, parameter, spelled, spelled_row
from scripted import CHAT, MESSAGES, RESPONSES, text_of

from dsv4_mlx.serve.refusal import Refusal
from dsv4_mlx.text.releases import V4_0731, V41

both = pytest.mark.parametrize("release", [V4_0731, V41], ids=lambda release: release.name)
every_api = pytest.mark.parametrize("path", APIS)
TYPES = {
    CHAT: (openai.types.chat.ChatCompletion, openai.types.chat.ChatCompletionChunk),
    RESPONSES: (openai.types.responses.Response, openai.types.responses.ResponseStreamEvent),
    MESSAGES: (anthropic.types.Message, anthropic.types.RawMessageStreamEvent),
}


@functools.cache
def adapter(path, stream):
    """The SDKs build their objects without checking them, but other clients do check."""
    return pydantic.TypeAdapter(TYPES[path][stream])


def checked(path, text, stream):
    bodies = events_in(text) if stream else [json.loads(text)]
    for body in bodies:
        if body.get("type") != "ping":
            adapter(path, stream).validate_python(body)
    return bodies


@both
def test_each_untidy_reply_reaches_the_client_as_it_was_meant(release):
    for name in ROWS:
        text, (reasoning, content, calls) = spelled_row(name, release)
        talk = Dialogue(CHAT, release, TOOLS)
        (choice,) = talk.hear(text)["choices"]
        whole = [call for call in calls if call not in (BAD, CUT)]
        offered = [(c["name"], c["arguments"]) for _, c in talk.calls() if c["arguments"] != "{"]
        assert [(tool, json.loads(arguments)) for tool, arguments in offered] == whole, name
        assert choice["message"]["reasoning_content"] == reasoning.lstrip("\n"), name
        if BAD in calls:
            assert "was not run" in choice["message"]["content"], name
        else:
            assert choice["message"]["content"] == content, name
        reason = "length" if CUT in calls else "tool_calls" if whole else "stop"
        assert choice["finish_reason"] == reason, name


@both
@every_api
@pytest.mark.parametrize("stream", [False, True])
def test_replies_have_the_sdks_fields_and_the_name_that_was_asked_for(path, release, stream):
    talk = Dialogue(path, release, TOOLS[:1], model="claude-opus", stream=stream)
    replies = ["Hm.</think>Yes.", f"Hm.</think>Wait.{LS}", f"</think>{LS[: LS.index('ls<')]}"]
    if path == RESPONSES:
        talk.fields["tools"] += [
            {"type": "custom", "name": "patch"},
            {"type": "tool_search", "execution": "client"},
        ]
        replies.append(block(invoke("patch", parameter("input", "a")), invoke("tool_search")))
    for reply in replies:
        bodies = checked(path, talk.sent(spelled(reply, release), talk.answer()), stream)
        heads = [body.get("response") or body.get("message") or body for body in bodies]
        assert {head["model"] for head in heads if "model" in head} == {"claude-opus"}


@both
@every_api
def test_a_stream_opens_before_the_first_token_and_is_kept_alive_by_events(path, release):
    talk = Dialogue(path, release, stream=True)
    answer = talk.answer()
    waiting = [answer.ping() for _ in range(3)]
    assert all(events_in(text) for text in waiting)
    events = checked(path, "".join(waiting) + talk.sent("Hm.</think>Yes.", answer), True)
    assert text_of(path, events) == "Yes."
    kinds = [event.get("type") or event["choices"][0]["delta"].get("role") for event in events]
    opening = {CHAT: "assistant", RESPONSES: "response.created", MESSAGES: "message_start"}[path]
    assert kinds[0] == opening and kinds.count(opening) == 1
    if path == RESPONSES:
        assert [event["sequence_number"] for event in events] == list(range(len(events)))


def test_a_failure_in_an_open_stream_is_a_whole_response():
    answer = Dialogue(RESPONSES, V4_0731, stream=True).answer()
    last = checked(RESPONSES, answer.ping() + answer.failure(Refusal("No.", 500)), True)[-1]
    assert (last["type"], last["response"]["error"]["message"]) == ("response.failed", "No.")


@both
def test_a_full_context_is_told_from_max_tokens(release):
    talk = Dialogue(MESSAGES, release, context=200)
    assert talk.hear("and so on " * 99, max_tokens=5)["stop_reason"] == "max_tokens"
    talk.history.append(user("More."))
    reply = talk.hear("and so on " * 99, max_tokens=999)
    assert reply["stop_reason"] == "model_context_window_exceeded"
