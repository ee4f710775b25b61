"""The reply parser: known faults, seeded damage, and its cost."""

import random
import re
import sys

import pytest
from replies import (
    BAD,
    CUT,
    LISTS,
    LS,
    RESET,
    ROWS,
    TOOLS,
    block,
    invoke,
    parameter,
    shell,
    spelled,
    spelled_row,
)

from dsv4_mlx.text.chat import markup
from dsv4_mlx.text.messages import Control
from dsv4_mlx.text.releases import DSML, PREVIEW, V41
from dsv4_mlx.text.replies import Content, Reasoning, ReplyParser, ToolCall
from dsv4_mlx.text.template import ToolParser

both = pytest.mark.parametrize("release", [PREVIEW, V41], ids=lambda r: r.name)


def units_of(text):
    """Each control token, and each other character."""
    return [u for piece in markup(text) for u in ([piece] if isinstance(piece, Control) else piece)]


def parse(*chunks, interrupted=False, **options):
    parser = ReplyParser(TOOLS, **{"thinking": True} | options)
    parts = [part for chunk in chunks for part in parser.feed(chunk)] + parser.finish(interrupted)
    calls = [
        (CUT if call.cut_short else BAD) if call.error else (call.name, call.arguments)
        for call in parts
        if isinstance(call, ToolCall)
    ]
    texts = ("".join(p.text for p in parts if isinstance(p, kind)) for kind in (Reasoning, Content))
    return *texts, calls


@both
@pytest.mark.parametrize("name", ROWS)
def test_each_reply_at_every_split(name, release):
    text, want = spelled_row(name, release)
    units = units_of(text)
    assert parse(*([unit] for unit in units)) == want
    for cut in range(len(units)):
        assert parse(units[:cut], units[cut:]) == want


def test_an_error_names_the_call_and_the_fault():
    parser = ReplyParser(TOOLS, thinking=False)
    twice = block(invoke("shell", parameter("command", "a"), parameter("command", "b")))
    parser.feed(markup(spelled(twice, PREVIEW)))
    (call,) = parser.finish()
    assert (call.name, call.arguments, call.cut_short) == ("shell", {}, False)
    assert call.error.startswith("The call of shell was not run: it has two values for command.")


def test_a_call_in_interrupted_reasoning_does_not_count():
    text = spelled(f"Hm.{RESET}", PREVIEW)
    assert parse(markup(text), interrupted=True) == (text, "", [])


def test_tokens_that_are_only_spelled_are_text():
    text = spelled(f"a</think>\ud800{LS}", PREVIEW)
    assert parse([text]) == (text.replace("\ud800", "\ufffd"), "", [])


def test_text_is_not_held_back_by_a_tag_that_it_names():
    parser, text = ReplyParser(TOOLS, thinking=False), f"Use <{DSML}invoke> if a < b, or <p"
    assert "".join(part.text for part in parser.feed(markup(text + "re"))) == text + "re"


def test_a_single_call_ends_the_reply_at_its_closer():
    parser = ReplyParser(TOOLS, thinking=False, single=True)
    units = units_of(spelled(block(shell("ls"), shell("pwd")), PREVIEW))
    fed = next(n for n, unit in enumerate(units, 1) if parser.feed([unit]) or parser.done)
    assert "".join(units[:fed]).endswith(f"ls</{DSML}parameter>\n</{DSML}invoke>")
    assert parser.finish() == [ToolCall(*LISTS)]
    draft = markup(spelled(f"{RESET}</think>{block(shell('ls', closer=''), shell('pwd'))}", V41))
    assert parse(draft, single=True)[2] == [LISTS]


@both
@pytest.mark.parametrize("name", ["an unclosed invoke", "odd string attributes", "a JSON body"])
def test_mlx_lm_gets_the_same_calls(name, release):
    text, _, _, calls = ROWS[name]
    inside = spelled(text.partition("<@tool_calls>")[2].removesuffix("</@tool_calls>"), release)
    tools = [{"type": "function", "function": tool} for tool in TOOLS]
    assert ToolParser(release)(inside, tools) == [{"name": n, "arguments": a} for n, a in calls]


@both
@pytest.mark.parametrize("name", [name for name in ROWS if name != "a draft in unclosed reasoning"])
def test_the_tool_parser_takes_a_session_s_whole_reply(name, release):
    """The row that is left out has no `</think>`, so its text reads as an answer with two calls."""
    text, (_, _, calls) = spelled_row(name, release)
    if whole := [{"name": c[0], "arguments": c[1]} for c in calls if c not in (BAD, CUT)]:
        assert ToolParser(release)(text, TOOLS) == whole
    else:
        with pytest.raises(ValueError, match="no complete"):
            ToolParser(release)(text, TOOLS)


PARAMETERS = {"shell": ["command"], "write": ["path", "content"], "read": ["path"], "finish": []}
MARKUP_LIKE = [
    *("<b>", "</div>", "</parameter>", "</invoke>", '<invoke name="shell">', "<parameter>", "<"),
    *("</", ">", "\n", " ", '"', "{}", "```", "</think>", "<think>", "<tool_calls>", "北"),
]


def random_calls(draw, filler):
    """Each value starts with a word that names its call and its parameter."""
    names = draw.choices(list(PARAMETERS), k=draw.randint(1, 4))
    calls = [
        (name, {p: f"v{n}{p}{filler()}" for p in PARAMETERS[name]}) for n, name in enumerate(names)
    ]
    return calls, block(*(invoke(n, *(parameter(*p) for p in a.items())) for n, a in calls))


def in_random_chunks(draw, text):
    units = units_of(text)
    cuts = sorted(draw.sample(range(len(units)), min(len(units), 8)))
    return [units[a:b] for a, b in zip([0, *cuts], [*cuts, len(units)], strict=True)]


@both
def test_values_that_look_like_markup_come_through_whole(release):
    draw = random.Random(0)
    for _ in range(300):
        calls, text = random_calls(draw, lambda: "".join(draw.choices(MARKUP_LIKE, k=5)))
        chunks = in_random_chunks(draw, spelled(text, release))
        assert parse(*chunks, thinking=False) == ("", "", calls)


def damaged(draw, tag):
    at = draw.randrange(len(tag))
    return draw.choice(
        [
            *("", "", tag * 2, tag.replace("@", ""), tag[:at] + tag[at + 1 :], tag[:-1]),
            *(f"{tag}\n</@parameter>", f"{tag}\n</@invoke>", f"{tag}\nSo:\n", f" {tag}"),
        ]
    )


@both
def test_damage_never_gives_a_call_the_arguments_of_another(release):
    draw, whole, refused = random.Random(1), 0, 0
    for _ in range(1500):
        calls, text = random_calls(draw, str)
        parts = re.split("(<[^<>]*>)", text)
        for at in draw.sample(range(1, len(parts), 2), draw.randint(1, 2)):
            parts[at] = damaged(draw, parts[at])
        text = "".join(parts)
        # With an invoke's closer and the next opener both gone, the reply is well formed again.
        if len(re.findall("<.?/?.?inv", text)) <= 2 * len(calls) - 2:
            continue
        # So it is when no token is left between two values: that is one value with markup in it.
        if re.search(r"v\d[^@]*v\d[^@]*</@", text):
            continue
        got = parse(markup(spelled(text, release)), thinking=False)
        assert parse(*in_random_chunks(draw, spelled(text, release)), thinking=False) == got, text
        for call in got[2]:
            if call in (BAD, CUT):
                refused += 1
                continue
            whole += 1
            owners = {int(n) for n in re.findall(r"v(\d)", str(call[1]))}
            assert len(owners) <= 1, text
            for value in call[1].values():
                assert len(re.findall(r"v\d", value)) <= 1, text
            for owner in owners:
                assert call[0] == calls[owner][0] or call[0] not in PARAMETERS, text
    assert whole > 2 * refused > 200


def work(text):
    """Lines of Python run, plus the characters handed to each function, for `text` as a stream."""
    count, units = 0, units_of(spelled(text, PREVIEW))

    def trace(frame, event, _):
        nonlocal count
        count += 1
        if event == "return":
            count += sum(len(v) for v in frame.f_locals.values() if type(v) is str) // 16
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        parse(*(units[at : at + 4] for at in range(0, len(units), 4)))
    finally:
        sys.settrace(before)
    return count


OPEN = '</think><@tool_calls><@invoke name="write">'
GROWING = {
    "a long value": lambda n: f"</think>{block(shell('some <b> text ' * n))}",
    "many calls": lambda n: f"</think>{block(shell('ls') * n)}",
    "many unclosed values": lambda n: (
        f"</think>{block(invoke('read', parameter('path', 'a', closer=''), closer='') * n)}"
    ),
    "nested values": lambda n: OPEN + parameter("path", "", closer="") * n + "</@parameter>" * n,
    "many drafts": lambda n: f"{LS}\nNo." * n,
    "many quotations": lambda n: "</think>" + 'a <@invoke name="x"><@parameter name="y">' * n,
    "many blocks in backticks": lambda n: "</think>" + f"a `{LS.lstrip()}`\n" * n,
    "many fences": lambda n: "</think>" + f"```{LS}\n```\n" * n,
    "tags that never end": lambda n: "</think>" + "<@invoke name=" * n + "<@" + "x" * 20 * n,
    "white space": lambda n: "</think></@invoke>" + "\n" * 40 * n,
    "many thinks": lambda n: "</think>" + "\n<think>a" * n,
}


@pytest.mark.parametrize("name", GROWING)
def test_work_is_linear_in_the_length(name):
    assert work(GROWING[name](320)) < 8 * 1.15 * work(GROWING[name](40))
