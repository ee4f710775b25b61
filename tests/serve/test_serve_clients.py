"""OpenAI's and Anthropic's own clients, against a real server and a scripted model."""

import json

import anthropic
import openai
import pytest
from scripted import ARGUMENTS, QUESTION, WEATHER, ScriptedSession, call_text, running

from dsv4_mlx.text import releases
from dsv4_mlx.text.chat import encode_chat


@pytest.fixture(scope="module", params=[releases.V4_0731, releases.V41], ids=lambda r: r.name)
def server(request):
    def script(prompt):
        thought = "Let me see.</think>" if prompt.endswith("<think>") else ""
        if "## Tools" in prompt and "<tool_result>" not in prompt:
            return f"{thought}I will look.{call_text(request.param)}"
        return f"{thought}It is dry ☀ today."

    with running(ScriptedSession(script), release=request.param, api_key="key") as server:
        server.release = request.param
        yield server


@pytest.fixture
def gpt(server):
    direct = openai.DefaultHttpxClient(trust_env=False)
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="key", http_client=direct) as client:
        yield client


@pytest.fixture
def claude(server):
    direct = anthropic.DefaultHttpxClient(trust_env=False)
    with anthropic.Anthropic(base_url=server.url, api_key="key", http_client=direct) as client:
        yield client


def assert_the_whole_turn_came_back(server):
    """Whichever API carried it, the model reads again just what it wrote."""
    call = {"name": "weather", "arguments": ARGUMENTS}
    said = {"content": "I will look.", "reasoning_content": "Let me see.", "tool_calls": [call]}
    messages = [QUESTION, {"role": "assistant", **said}, {"role": "tool", "content": "dry"}]
    session, options = server.session, {"tools": [WEATHER], "release": server.release.name}
    assert f"Let me see.</think>I will look.{call_text(server.release)}" in session.prompt_text
    assert session.prompt == encode_chat(session.tokenizer, messages, **options)


@pytest.mark.parametrize("stream", [False, True])
def test_chat_completions_round_trip(server, gpt, stream):
    def ask(*messages):
        tools = [{"type": "function", "function": WEATHER}]
        request = {"model": "gpt-whatever", "messages": messages, "tools": tools}
        if not stream:
            return gpt.chat.completions.create(**request)
        usage = {"stream_options": {"include_usage": True}}
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in gpt.chat.completions.create(**request, **usage, stream=True):
            state.handle_chunk(chunk)
        return state.get_final_completion()

    first = ask(QUESTION)
    (choice,) = first.choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, json.loads(call.function.arguments)) == ("tool_calls", ARGUMENTS)
    assert first.usage.prompt_tokens == len(server.session.prompt)
    assert first.usage.completion_tokens == server.session.stats.generated_tokens
    assert first.usage.prompt_tokens_details.cached_tokens == 3
    result = {"role": "tool", "tool_call_id": call.id, "content": "dry"}
    (choice,) = ask(QUESTION, choice.message, result).choices
    assert (choice.message.content, choice.finish_reason) == ("It is dry ☀ today.", "stop")
    assert_the_whole_turn_came_back(server)


@pytest.mark.parametrize("stream", [False, True])
def test_responses_round_trip(server, gpt, stream):
    def ask(*items):
        request = {"model": "x", "input": items, "tools": [{"type": "function", **WEATHER}]}
        if not stream:
            return gpt.responses.create(**request)
        with gpt.responses.stream(**request) as events:
            return events.get_final_response()

    first = ask(QUESTION)
    assert [item.type for item in first.output] == ["reasoning", "message", "function_call"]
    assert json.loads(first.output[2].arguments) == ARGUMENTS
    assert first.usage.input_tokens_details.cached_tokens == 3
    result = {"type": "function_call_output", "call_id": first.output[2].call_id, "output": "dry"}
    assert ask(QUESTION, *first.output, result).output_text == "It is dry ☀ today."
    assert_the_whole_turn_came_back(server)


@pytest.mark.parametrize("stream", [False, True])
def test_messages_round_trip(server, claude, stream):
    tool = {"name": "weather", "description": "The forecast", "input_schema": WEATHER["parameters"]}
    request = {"model": "x", "tools": [tool], "thinking": {"type": "adaptive"}}

    def ask(*messages):
        if not stream:
            return claude.messages.create(**request, max_tokens=999, messages=messages)
        with claude.messages.stream(**request, max_tokens=999, messages=messages) as events:
            return events.get_final_message()

    first = ask(QUESTION)
    assert [block.type for block in first.content] == ["thinking", "text", "tool_use"]
    assert (first.stop_reason, first.content[2].input) == ("tool_use", ARGUMENTS)
    counted = claude.messages.count_tokens(**request, messages=[QUESTION]).input_tokens
    assert counted == len(server.session.prompt)
    assert (first.usage.input_tokens, first.usage.cache_read_input_tokens) == (counted - 3, 3)
    result = {"type": "tool_result", "tool_use_id": first.content[2].id, "content": "dry"}
    said = {"role": "assistant", "content": first.content}
    second = ask(QUESTION, said, {"role": "user", "content": [result]})
    assert (second.content[1].text, second.stop_reason) == ("It is dry ☀ today.", "end_turn")
    assert_the_whole_turn_came_back(server)


def test_replies_arrive_in_pieces_and_end_at_stop_strings(gpt, claude):
    request = {"model": "x", "messages": [QUESTION], "max_tokens": 99}
    chunks = list(gpt.chat.completions.create(**request, stop=["see", "☀ to"], stream=True))
    texts = [chunk.choices[0].delta.content for chunk in chunks if chunk.choices[0].delta.content]
    assert ("".join(texts), chunks[-1].choices[0].finish_reason) == ("It is dry ", "stop")
    with claude.messages.stream(**request, stop_sequences=["see", "☀ to"]) as events:
        assert list(filter(None, events.text_stream)) == texts and len(texts) > 2
        last = events.get_final_message()
    assert (last.stop_reason, last.stop_sequence) == ("stop_sequence", "☀ to")


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_completions(server, gpt):
    whole = gpt.completions.create(model="x", prompt="<｜User｜>Hi", stop="today")
    assert (whole.choices[0].text, whole.choices[0].finish_reason) == ("It is dry ☀ ", "stop")
    assert server.session.prompt[:2] == [0, server.session.tokenizer.vocab[releases.USER]]
    chunks = list(gpt.completions.create(model="x", prompt=[0, 9], max_tokens=2, stream=True))
    assert [chunk.choices[0].text for chunk in chunks] == ["It", " is"]
    assert (chunks[-1].choices[0].finish_reason, chunks[-1].usage.total_tokens) == ("length", 4)


def test_models_and_errors(gpt, claude):
    for client, module in ((gpt, openai), (claude, anthropic)):
        assert [model.id for model in client.models.list()] == ["toy"]
        assert client.models.retrieve("any/name").id == "toy"
        with pytest.raises(module.AuthenticationError, match="API key"):
            client.with_options(api_key="other").models.list()
    with pytest.raises(openai.BadRequestError) as caught:
        gpt.responses.create(model="x", input="rain " * 5000)
    assert caught.value.code == "context_length_exceeded"
