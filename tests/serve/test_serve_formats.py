"""JSON formats, strict tools and forced calls, in each API's shape."""

import json
import random

import jsonschema
import pytest
from random_schemas import random_schema
from scripted import (
    ARGUMENTS,
    CHAT,
    MESSAGES,
    RESPONSES,
    WEATHER,
    ScriptedSession,
    call_text,
    demo_tokenizer,
    request_for,
    running,
    text_of,
)
from scripted_agent import tiny_model

import dsv4_mlx
from dsv4_mlx.text import releases

every_api = pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
RAIN = {
    "type": "object",
    "properties": {"rain": {"type": "boolean"}},
    "required": ["rain"],
    "additionalProperties": False,
}
THINKING = {
    CHAT: {"reasoning_effort": "high"},
    RESPONSES: {"reasoning": {"effort": "high"}},
    MESSAGES: {"thinking": {"type": "adaptive"}},
}


def with_format(path, schema):
    shape = {"type": "json_schema", "schema": schema}
    if path == CHAT:
        return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
    return {"text" if path == RESPONSES else "output_config": {"format": shape}}


def with_tool(path, schema, forced=False, strict=True):
    tool = {"name": "weather", "parameters": schema, "strict": strict}
    if path == MESSAGES:
        tool["input_schema"] = tool.pop("parameters")
        return {"tools": [tool], "tool_choice": {"type": "any" if forced else "auto"}}
    tool = {"type": "function", **({"function": tool} if path == CHAT else tool)}
    return {"tools": [tool], "tool_choice": "required" if forced else "auto"}


def calls_of(path, reply):
    if path == MESSAGES:
        return [block["input"] for block in reply["content"] if "input" in block]
    if path == RESPONSES:
        return [json.loads(item["arguments"]) for item in reply["output"] if "arguments" in item]
    calls = reply["choices"][0]["message"].get("tool_calls", ())
    return [json.loads(call["function"]["arguments"]) for call in calls]


def scripted(path, script, release=releases.PREVIEW, **body):
    with running(session := ScriptedSession(script), thinking=False, release=release) as server:
        status, reply = server.ask(path, request_for(path) | body)
    assert status == 200, reply
    return reply, session


@every_api
def test_the_model_is_shown_the_schema_and_reasons_freely_before_it(path):
    script = 'Hm, {].</think>{"rain": true}'
    reply, session = scripted(path, script, **with_format(path, RAIN), **THINKING[path])
    assert "Hm, {]." in str(reply) and text_of(path, reply) == '{"rain": true}'
    assert f"{releases.BEFORE_SCHEMA}{json.dumps(RAIN)}{releases.USER}" in session.prompt_text


def test_the_agents_sdk_s_default_verbosity_is_accepted():
    assert text_of(RESPONSES, scripted(RESPONSES, "Yes.", text={"verbosity": "low"})[0]) == "Yes."


def test_json_object_lets_nothing_follow_the_object():
    def script(prompt):
        return "" if "[1]}" in prompt else '{"a": [1]}, I think.'

    reply, _ = scripted(CHAT, script, response_format={"type": "json_object"})
    assert text_of(CHAT, reply) == '{"a": [1]}'


@every_api
@pytest.mark.parametrize("release", [releases.PREVIEW, releases.V41], ids=["v4", "v41"])
@pytest.mark.parametrize("strict", [False, True])
def test_a_forced_call_comes_after_reasoning(path, release, strict):
    def script(prompt):
        # It would end its reply without a call, and finds its reasoning ended instead.
        return "Hm." if prompt.endswith("<think>") else call_text(release)

    tool = with_tool(path, WEATHER["parameters"], forced=True, strict=strict)
    reply, _ = scripted(path, script, release, **tool, **THINKING[path])
    assert "Hm." in str(reply) and calls_of(path, reply) == [ARGUMENTS]


@every_api
def test_a_strict_tool_leaves_the_choice_of_words_or_a_call(path):
    tool = with_tool(path, WEATHER["parameters"])
    assert text_of(path, scripted(path, "No <b>need</b>.", **tool)[0]) == "No <b>need</b>."
    reply, _ = scripted(path, f"I will look.{call_text(count=2)}", **tool)
    assert (text_of(path, reply), calls_of(path, reply)) == ("I will look.", [ARGUMENTS] * 2)
    both = tool | with_format(path, RAIN)
    assert calls_of(path, scripted(path, call_text(), **both)[0]) == [ARGUMENTS]
    assert text_of(path, scripted(path, '{"rain":false}', **both)[0]) == '{"rain":false}'


def test_reasoning_is_ended_at_its_budget():
    def script(prompt):
        return " the" * 99 if prompt.endswith("<think>") else "Yes."

    reply, _ = scripted(MESSAGES, script, thinking={"type": "enabled", "budget_tokens": 20})
    assert [reply["content"][0]["thinking"], text_of(MESSAGES, reply)] == [" the" * 20, "Yes."]


@every_api
def test_a_part_that_cannot_be_enforced_is_named(path):
    schema = {"type": "object", "properties": {"tags": {"type": "array", "uniqueItems": True}}}
    with running(ScriptedSession("Yes.")) as server:
        for body, place in [(with_format, ".schema"), (with_tool, "weather.parameters")]:
            status, reply = server.ask(path, request_for(path) | body(path, schema))
            assert status == 400 and f"{place}.properties.tags cannot" in reply["error"]["message"]
        loose = with_tool(path, schema, strict=False)
        assert server.ask(path, request_for(path) | loose)[0] == 200


def test_a_model_that_knows_no_json_fits_a_random_schema_and_makes_a_valid_call():
    schema = random_schema(random.Random(1), 1)
    with running(dsv4_mlx.Session(tiny_model(), demo_tokenizer()), thinking=False) as server:
        answer = server.ask(CHAT, request_for(CHAT) | with_format(CHAT, schema))[1]
        tool = with_tool(CHAT, schema, forced=True) | {"parallel_tool_calls": False}
        (call,) = calls_of(CHAT, server.ask(CHAT, request_for(CHAT) | tool)[1])
    for value in (json.loads(text_of(CHAT, answer)), call):
        jsonschema.validate(value, schema)
