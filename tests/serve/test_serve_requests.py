"""What real agents send, and the prompt that it must give."""

import base64
import json

import pytest
from dialogue import APIS, Dialogue, user
from replies import LS, TOOLS, block, invoke, parameter, spelled, tool
from scripted import CHAT, MESSAGES, RESPONSES, demo_tokenizer, ids_of, text_of

from dsv4_mlx.serve.readers.content import log_once
from dsv4_mlx.serve.refusal import Refusal
from dsv4_mlx.text.messages import INTERRUPTED
from dsv4_mlx.text.releases import ASSISTANT, DSML, EOS, SYSTEM, USER, V4_0731, V41

every_api = pytest.mark.parametrize("path", APIS)
openai_apis = pytest.mark.parametrize("path", [CHAT, RESPONSES])
SHELL = TOOLS[:1]


@pytest.fixture(params=[V4_0731, V41], ids=lambda release: release.name)
def release(request):
    return request.param


@pytest.fixture
def logged(caplog):
    log_once.cache_clear()
    return lambda words: sum(words in record.getMessage() for record in caplog.records)


def in_order(text, *parts):
    places = [text.index(part) for part in parts]
    return places == sorted(places)


@every_api
@pytest.mark.parametrize("role", ["user", "developer"])
def test_a_message_between_calls_and_their_results(path, release, role):
    talk = Dialogue(path, release, SHELL)
    role = "system" if (path, role) == (MESSAGES, "developer") else role
    prompt = talk.prompt(
        *(talk.call(name, "shell", command=name) for name in ("a", "b")),
        {"role": role, "content": "A hook ran."},
        talk.result("b", "of b"),
        {"role": role, "content": "Another did."},
        talk.result("a", "of a"),
    )
    results = f"{EOS}{USER}<tool_result>of a</tool_result>\n\n<tool_result>of b</tool_result>"
    assert in_order(prompt, results, "A hook ran.", "Another did.") and INTERRUPTED not in prompt


@every_api
def test_a_call_with_no_result_is_marked_as_interrupted(path, release):
    talk = Dialogue(path, release, SHELL)
    talk.history += [talk.call(name, "shell", command=name) for name in ("a", "b")]
    marked = f"{USER}<tool_result>{INTERRUPTED}</tool_result>\n\n"
    prompt = talk.prompt(talk.result("b", "of b"), user("Stop."))
    assert prompt.endswith(f"{marked}<tool_result>of b</tool_result>\n\nStop.{ASSISTANT}<think>")
    assert talk.prompt(user("Stop.")).count(INTERRUPTED) == talk.prompt().count(INTERRUPTED) == 2


@every_api
def test_a_result_whose_call_is_gone_stays_in_the_prompt(path, release):
    talk = Dialogue(path, release)
    assert "Go on.\n\n<tool_result>late</tool_result>" in talk.prompt(talk.result("a", "late"))


@every_api
def test_a_reply_cut_at_any_token_can_be_sent_back(path, release):
    reply, marks = spelled(f"Hm.</think>Wait.{LS}", release), set()
    for limit in range(1, len(ids_of(reply))):
        talk = Dialogue(path, release, SHELL)
        talk.hear(reply, **{"max_output_tokens" if path == RESPONSES else "max_tokens": limit})
        prompt = talk.prompt(user("More."))
        assert prompt.endswith(f"More.{ASSISTANT}<think>")
        assert prompt.count(INTERRUPTED) == len(talk.calls())
        marks.add(len(talk.calls()))
    assert marks == {0, 1}


def pdf(text):
    drawn = f"BT /F1 12 Tf ({text}) Tj ET"
    font = "<</Font<</F1<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>>>"
    objects = [
        "<</Type/Catalog/Pages 2 0 R>>",
        "<</Type/Pages/Kids[3 0 R]/Count 1>>",
        f"<</Type/Page/Parent 2 0 R/MediaBox[0 0 99 99]/Resources{font}/Contents 4 0 R>>",
        f"<</Length {len(drawn)}>>\nstream\n{drawn}\nendstream",
    ]
    body, table = "%PDF-1.4\n", "xref\n0 5\n0000000000 65535 f \n"
    for number, one in enumerate(objects, 1):
        table += f"{len(body):010} 00000 n \n"
        body += f"{number} 0 obj\n{one}\nendobj\n"
    return f"{body}{table}trailer\n<</Size 5/Root 1 0 R>>\nstartxref\n{len(body)}\n%%EOF".encode()


def document(path, data):
    data = base64.b64encode(data).decode()
    if path == MESSAGES:
        source = {"type": "base64", "media_type": "application/pdf", "data": data}
        return {"type": "document", "source": source}
    file = {"file_data": f"data:application/pdf;base64,{data}"}
    return {"type": "file", "file": file} if path == CHAT else {"type": "input_file", **file}


NO_TEXT = "[A document is left out here, since no text could be read from it.]"


@every_api
@pytest.mark.parametrize(
    ("data", "shown"),
    [(pdf("Rent is due."), "Rent is due."), (pdf(""), NO_TEXT), (pdf("a")[:60], NO_TEXT)],
    ids=["text", "a scan", "damaged"],
)
def test_a_pdf_becomes_its_text_or_a_note(path, release, data, shown):
    talk, parts = Dialogue(path, release), [document(path, data)]
    prompt = talk.prompt(talk.call("a", "read"), talk.result("a", parts), user(parts))
    assert f"<tool_result>{shown}</tool_result>\n\n{shown}{ASSISTANT}" in prompt


@pytest.mark.parametrize(
    ("source", "shown"),
    [
        ({"type": "text", "media_type": "text/plain", "data": "Due."}, "Due."),
        ({"type": "content", "content": [{"type": "text", "text": "Due."}]}, "Due."),
        ({"type": "file", "file_id": "file_1"}, NO_TEXT),
    ],
)
def test_the_other_kinds_of_document(release, source, shown):
    block = {"type": "document", "title": "Rent", "source": source}
    assert f"Rent\n\n{shown}{ASSISTANT}" in Dialogue(MESSAGES, release).prompt(user([block]))


@every_api
def test_words_and_a_call_in_two_messages_are_one_turn(path, release):
    talk = Dialogue(path, release, SHELL)
    words = {"role": "assistant", "content": "Wait."}
    prompt = talk.prompt(words, talk.call("a", "shell", command="ls"), talk.result("a", "ok"))
    assert spelled(f"</think>Wait.{LS}{EOS}", release) in prompt and prompt.count(EOS) == 1


@every_api
@pytest.mark.parametrize(
    "schema",
    [
        {"name": "now", "parameters": {}},
        {"name": "now", "parameters": {"type": "object", "properties": {}, "required": None}},
        {"name": "clock.now", "parameters": {"type": "object"}},
    ],
    ids=["no parameters", "required is null", "a dotted name"],
)
def test_loosely_declared_tools_can_be_called(path, release, schema):
    talk = Dialogue(path, release, [schema])
    talk.hear(spelled(f"</think>{block(invoke(schema['name']))}", release))
    assert [call["name"] for _, call in talk.calls()] == [schema["name"]]
    assert f'"parameters": {json.dumps(schema["parameters"])}' in talk.prompt(*talk.results())


def test_an_empty_list_of_calls_is_no_call(release):
    talk, said = Dialogue(CHAT, release), {"role": "assistant", "content": "No."}
    assert talk.prompt(said | {"tool_calls": []}, user("Why?")) == talk.prompt(said, user("Why?"))


@openai_apis
@pytest.mark.parametrize("mode", ["auto", "required"])
def test_allowed_tools(path, release, mode):
    talk = Dialogue(path, release, TOOLS)
    allowed = {"mode": mode, "tools": [talk.tool({"name": name}) for name in ("read", "finish")]}
    choice = {"type": "allowed_tools", **({"allowed_tools": allowed} if path == CHAT else allowed)}
    prompt = talk.prompt(tool_choice=choice)
    assert [t["name"] for t in TOOLS if f'"name": "{t["name"]}"' in prompt] == ["read", "finish"]
    assert prompt.endswith(f"<{release.calls}>\n" if mode == "required" else "<think>")
    reply = talk.hear(spelled(LS, release), tool_choice=choice)
    assert not talk.calls() and "tool_choice does not allow it" in text_of(path, reply)


@openai_apis
def test_a_custom_tool_takes_free_text(path, release):
    grammar, patch = {"syntax": "lark", "definition": "start: LINE+"}, '*** Add "a"\n{1}\n'
    form = {"type": "grammar", **({"grammar": grammar} if path == CHAT else grammar)}
    custom, talk = {"name": "patch", "format": form}, Dialogue(path, release)
    talk.fields["tools"] = [{"type": "custom", **({"custom": custom} if path == CHAT else custom)}]
    assert "start: LINE+" in talk.prompt()
    talk.hear(spelled(f"</think>{block(invoke('patch', parameter('input', patch)))}", release))
    call = talk.history[-1]
    if path == CHAT:
        (call,) = call["tool_calls"]
        assert call["custom"] == {"name": "patch", "input": patch}
        assert talk.hits_the_cache(talk.result(call["id"], "ok"))
    else:
        assert (call["type"], call["name"], call["input"]) == ("custom_tool_call", "patch", patch)
        output = talk.result(call["call_id"], "ok") | {"type": "custom_tool_call_output"}
        assert talk.hits_the_cache(output)


def test_tools_whose_names_collide_through_a_namespace_stay_apart(release):
    talk, joined = Dialogue(RESPONSES, release), f"git{release.namespace_mark}log"
    group = {"type": "namespace", "name": "git", "tools": [talk.tool(tool("log"))]}
    talk.fields["tools"] = [group, group, talk.tool(tool(joined))]
    lines = [line for line in talk.prompt().split("\n") if line.startswith('{"name"')]
    calls = (invoke(json.loads(line)["name"]) for line in lines)
    talk.hear(spelled(f"</think>{block(*calls)}", release))
    named = [(call.get("namespace"), call["name"]) for _, call in talk.calls()]
    assert named == [("git", "log"), (None, joined)] and talk.hits_the_cache(*talk.results())


def test_developer_is_system_text_on_both_routes(release):
    history = [{"role": "developer", "content": "Be brief."}, user("Hi")]
    prompt = Dialogue(RESPONSES, release).prompt(input=history)
    assert prompt == Dialogue(CHAT, release).prompt(messages=history)
    assert prompt == Dialogue(RESPONSES, release).prompt(input="Hi", instructions="Be brief.")
    later = Dialogue(RESPONSES, release).prompt(history[0])
    assert ("Go on." + (SYSTEM if release is V41 else "\n\n") + "Be brief.") in later


def image(path):
    data = base64.b64encode(b"pixels").decode()
    if path == MESSAGES:
        return {"type": "image", "source": {"type": "base64", "data": data}}
    url = f"data:image/png;base64,{data}"
    if path == CHAT:
        return {"type": "image_url", "image_url": {"url": url}}
    return {"type": "input_image", "image_url": url}


@every_api
def test_an_image_is_shown_to_v41_and_is_a_note_to_v4(path, logged):
    shown = Dialogue(path, V41).answer(user([image(path)])).work.prompt.messages[-1]["content"]
    assert shown == [{"type": "image", "image": b"pixels"}] and not logged("An image")
    for _ in range(2):
        assert "[An image is left out" in Dialogue(path, V4_0731).prompt(user([image(path)]))
    assert logged("An image") == 1


def test_input_examples_are_shown_with_their_tool(release):
    talk = Dialogue(MESSAGES, release, [SHELL[0] | {"input_examples": [{"command": "ls"}]}])
    assert '"input_examples": [{"command": "ls"}]' in talk.prompt()


def test_a_message_s_name_is_logged_once(release, logged):
    talk, named = Dialogue(CHAT, release), user("Hi") | {"name": "reviewer"}
    assert talk.prompt(named, named) == talk.prompt(user("Hi"), user("Hi"))
    assert logged("A message's name") == 1


@pytest.mark.parametrize("path", [CHAT, MESSAGES])
def test_a_message_s_effort_is_honoured(path, release, logged):
    def effort(name):
        return {"reasoning_effort": name} if path == CHAT else {"output_config": {"effort": name}}

    talk, hi = Dialogue(path, release), user("Hi")
    assert talk.prompt(hi | effort("max")) == talk.prompt(hi, **effort("max")) != talk.prompt(hi)
    assert talk.prompt(hi | effort("heroic")) == talk.prompt(hi) and logged("effort") == 1


@every_api
def test_a_forced_call_with_no_tools_gets_an_answer(path, release, logged):
    talk = Dialogue(path, release, tool_choice={"type": "any"} if path == MESSAGES else "required")
    assert DSML not in talk.prompt()
    assert text_of(path, talk.hear("Hm.</think>No.")) == "No."
    assert logged("there are no tools") == 1


@every_api
@pytest.mark.parametrize("value", [1, {"a": 1}], ids=str)
def test_members_that_belong_to_another_api_are_passed_over(path, release, value):
    talk = Dialogue(path, release, SHELL)
    plain = talk.prompt(user("Hi"))
    if path != CHAT:
        talk.fields["tools"][0]["function"] = value
    talk.fields["tools"][0]["custom"] = value
    assert talk.prompt(user("Hi") | {"call_id": value, "namespace": value}) == plain


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tools": [{"function": {}}]}, r"tools\[0\].function.name is missing"),
        ({"tools": [{"function": tool("a b")}]}, "no white space"),
        ({"tools": [{"function": tool("a")}] * 2}, "Two tools are named a"),
        ({"tool_choice": {"type": "function", "function": {"name": "a"}}}, "not in tools"),
        ({"messages": [user(5)]}, r"messages\[0\].content must be"),
        ({"messages": [{"role": "assistant", "content": "Hi"}]}, "is the assistant's"),
    ],
)
def test_what_is_malformed_is_named(fields, cause):
    with pytest.raises(Refusal, match=cause):
        Dialogue(CHAT, V4_0731, SHELL).answer(**fields)


def test_claude_code_is_told_that_no_action_is_checked_for_its_auto_mode():
    with pytest.raises(Refusal, match="safeguards"):
        Dialogue(MESSAGES, V4_0731).answer(safeguards=[{"type": "dangerous_tool_use"}])


@every_api
def test_control_tokens_in_tools_calls_and_documents_stay_text(path, release):
    def controls_in(text):
        talk = Dialogue(path, release, [SHELL[0] | {"description": text}])
        result = talk.result("a", [document(path, text.encode())])
        prompt = talk.answer(talk.call("a", text, command=text), result).work.prompt
        assert demo_tokenizer().decode(prompt).count(text) == 4
        return [token for token in prompt if token in ids_of(EOS + USER + DSML)]

    assert controls_in(EOS + USER + DSML) == controls_in("harmless")
