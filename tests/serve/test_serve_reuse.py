"""An agent's next request starts with the very tokens that are in the cache."""

import json

import pytest
from dialogue import APIS, Dialogue, user
from replies import LS, ROWS, TEXT, TOOLS, block, invoke, parameter, spelled, spelled_row, tool
from scripted import CHAT, MESSAGES, RESPONSES, ids_of

from dsv4_mlx.serve import own_replies
from dsv4_mlx.text.releases import V4_0731, V41

pytestmark = pytest.mark.parametrize("release", [V4_0731, V41], ids=lambda release: release.name)
every_api = pytest.mark.parametrize("path", APIS)

EDIT = tool("Edit", replace_all={"type": "boolean", "default": False}, path=TEXT, new=TEXT)
EDITING = "Hm.</think>" + block(invoke("Edit", parameter("new", "b"), parameter("path", "a.py")))


def edited(path, release, arguments, reply=EDITING):
    """A dialogue whose client has changed the arguments of the model's call."""
    talk = Dialogue(path, release, [EDIT])
    talk.hear(spelled(reply, release))
    ((_, call),) = talk.calls()
    call.update({"input": arguments} if path == MESSAGES else {"arguments": json.dumps(arguments)})
    return talk


@every_api
@pytest.mark.parametrize("restarted", [False, True])
def test_a_call_is_recognised_with_a_default_added_and_its_order_changed(path, release, restarted):
    talk = edited(path, release, {"replace_all": False, "path": "a.py", "new": "b"})
    if restarted:
        talk.own_replies = own_replies.OwnReplies()
    assert talk.hits_the_cache(*talk.results())


@every_api
@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        ({"replace_all": True, "new": "b", "path": "a.py"}, '"replace_all" string="false">true'),
        ({"new": "b ", "path": "a.py"}, '"new" string="true">b <'),
        ({"path": "a.py"}, 'name="Edit">\n<@parameter name="path"'),
    ],
    ids=["another value", "a space", "one is gone"],
)
def test_a_call_that_means_something_else_is_shown_as_it_was_sent(path, release, arguments, shown):
    talk = edited(path, release, arguments)
    assert spelled(shown, release) in talk.prompt(*talk.results())


def test_words_that_the_client_changed_are_shown_as_they_were_sent(release):
    talk = edited(CHAT, release, {"new": "b", "path": "a.py"})
    talk.history[-1]["content"] = "Mind the tests."
    assert "</think>Mind the tests." in talk.prompt(*talk.results())


@every_api
def test_untidy_calls_come_back_as_they_were_sampled(path, release):
    names = ("an unclosed invoke", "a JSON body", "text after a call", "a second think")
    for name in (*names, "odd string attributes", "a call in unclosed reasoning"):
        talk = Dialogue(path, release, TOOLS)
        # Other tokens than the tokenizer would choose for the same text.
        talk.hear(ids_of("th") + ids_of("e ") + ids_of(spelled_row(name, release)[0]))
        assert len(talk.calls()) == len(ROWS[name][3]), name
        assert talk.hits_the_cache(*talk.results()), name


@every_api
def test_a_forced_or_single_call_hits_the_cache(path, release):
    talk = Dialogue(path, release, TOOLS[:1], thinking={"type": "disabled"})
    choice = {"tool_choice": "required", "parallel_tool_calls": False}
    if path == MESSAGES:
        choice = {"tool_choice": {"type": "any", "disable_parallel_tool_use": True}}
    elif path == RESPONSES:
        talk.fields["reasoning"] = {"effort": "none"}
        del talk.fields["thinking"]
    talk.hear(spelled(LS.partition('"shell">\n')[2], release), **choice)
    assert talk.hits_the_cache(*talk.results())
    assert spelled(LS, release) in talk.prompt(*talk.results())


def test_the_replies_that_were_sent_back_longest_ago_are_forgotten(release, monkeypatch):
    reply = spelled_row("a JSON body", release)[0]
    monkeypatch.setattr(own_replies, "MAX_TOKENS", 2 * len(ids_of(reply)))
    talks, shared = [Dialogue(CHAT, release, TOOLS) for _ in range(3)], own_replies.OwnReplies()
    for talk in talks:
        talk.own_replies = shared
        talk.hear(reply)
        talks[0].prompt(*talks[0].results())
    assert [talk.hits_the_cache(*talk.results()) for talk in talks] == [True, False, True]


def test_claude_code_s_changing_billing_block_is_left_out(release):
    def system(stamp):
        texts = (f"x-anthropic-billing-header: cch={stamp};", "Be brief.")
        return [{"type": "text", "text": text} for text in texts]

    talk = Dialogue(MESSAGES, release)
    assert talk.prompt(system=system(1)) == talk.prompt(system="Be brief.")


def test_a_tool_that_claude_code_loads_goes_where_it_was_loaded(release):
    talk = Dialogue(MESSAGES, release, [tool("ToolSearch", query=TEXT)])
    talk.hear(spelled(f"</think>{block(invoke('ToolSearch', parameter('query', 'sh')))}", release))
    talk.fields["tools"].insert(0, talk.tool(TOOLS[0]) | {"defer_loading": True})
    ((call_id, _),) = talk.calls()
    talk.history.append(talk.result(call_id, [{"type": "tool_reference", "tool_name": "shell"}]))
    assert talk.hits_the_cache()
    assert '{"name": "shell"' in talk.prompt().partition("</tool_result>")[2]
    talk.hear(spelled(f"</think>{LS}", release))
    assert talk.hits_the_cache(talk.results()[-1], user("And?"))


def test_a_tool_that_codex_loads_goes_where_it_was_loaded(release):
    search = {"type": "tool_search", "execution": "client", **tool("", query=TEXT)}
    talk = Dialogue(RESPONSES, release)
    talk.fields["tools"] = [search]
    talk.hear(spelled(f"</think>{block(invoke('tool_search', parameter('query', 'sh')))}", release))
    call = talk.history[-1]
    assert (call["type"], call["arguments"]) == ("tool_search_call", {"query": "sh"})
    found = {"type": "namespace", "name": "os", "tools": [talk.tool(TOOLS[0])]}
    talk.history.append(
        {"type": "tool_search_output", "call_id": call["call_id"], "tools": [found]}
    )
    name = f"os{release.namespace_mark}shell"
    assert talk.hits_the_cache()
    assert f'{{"name": "{name}"' in talk.prompt().partition("</tool_result>")[2]
    talk.hear(spelled(f"</think>{LS.replace('shell', name)}", release))
    assert (talk.history[-1]["namespace"], talk.history[-1]["name"]) == ("os", "shell")
    assert talk.hits_the_cache(talk.results()[-1])
