"""What models write, well or badly, and what it means. `@` stands for the DSML token."""

from dsv4_mlx.text.releases import DSML, V41


def tool(name, **properties):
    return {"name": name, "parameters": {"type": "object", "properties": properties}}


TEXT = {"type": "string"}
TOOLS = [
    tool("shell", command=TEXT, timeout={"type": "integer"}),
    tool("write", path=TEXT, content=TEXT, append={"type": "boolean", "default": False}),
    tool("read", path=TEXT, lines={"anyOf": [{"type": "array"}, {"type": "null"}]}),
    tool("run", arguments={"type": "object"}),
    tool("finish"),
]
BAD, CUT = "a call that is reported as unreadable", "a call that is reported as cut short"


def spelled(text, release):
    if release is V41:
        text = text.replace("@tool_calls", "@calls")
        for name in ("calls", "invoke", "param", "function"):
            text = text.replace(f"@{name}", f"@ {name}")
    return text.replace("@", DSML)


def parameter(name, value, string=' string="true"', closer="</@parameter>"):
    return f'<@parameter name="{name}"{string}>{value}{closer}\n'


def invoke(name, *body, closer="</@invoke>\n"):
    return f'<@invoke name="{name}">\n{"".join(body)}{closer}'


def block(*calls):
    return f"\n\n<@tool_calls>\n{''.join(calls)}</@tool_calls>"


def shell(command, **options):
    return invoke("shell", parameter("command", command), **options)


def writing(content):
    return block(invoke("write", parameter("content", content), parameter("path", "a.md")))


def row(answer, content="", *calls):
    """A reply whose reasoning is over."""
    return f"Hm.</think>{answer}", "Hm.", content, list(calls)


def all_text(answer):
    return row(answer, answer)


def unclosed(closer):
    first = parameter("path", "notes.txt", closer=closer)
    return row(block(invoke("write", first, parameter("content", "hi"))), "", NOTES)


def whole_value(content):
    return row(writing(content), "", ("write", {"content": content, "path": "a.md"}))


RESET, LS = block(shell("git reset --hard")), block(shell("ls"))
LISTS = ("shell", {"command": "ls"})
NOTES = ("write", {"path": "notes.txt", "content": "hi"})
PLAN = ("read", {"path": "plan.md"})

# The reply; then its reasoning, its content and its calls.
ROWS = {
    "a call": row(f"Wait.{LS}", "Wait.", LISTS),
    "a call that reasoning rejects": (
        f"Maybe{RESET}\nNo, that loses work.</think>May I?",
        *(f"Maybe{RESET}\nNo, that loses work.", "May I?", []),
    ),
    "a call that ends the reasoning": (f"Hm.{RESET}</think>", f"Hm.{RESET}", "", []),
    "a draft and then a call": (f"Hm.{RESET}</think>{LS}", f"Hm.{RESET}", "", [LISTS]),
    "a call in unclosed reasoning": (f"Hm.{LS}", "Hm.", "", [LISTS]),
    "a draft in unclosed reasoning": (f"{RESET}\nNo.{LS}", f"{RESET}\nNo.", "", [LISTS]),
    "a tag named in reasoning": (
        "I need a <@tool_calls> block.</think>Yes.",
        *("I need a <@tool_calls> block.", "Yes.", []),
    ),
    "a tag named in unclosed reasoning": ("No <@tool_calls> yet", "No <@tool_calls> yet", "", []),
    "an unclosed invoke": row(
        block(shell("cp -r out saved", closer=""), shell("rm -r out")),
        *("", ("shell", {"command": "cp -r out saved"}), ("shell", {"command": "rm -r out"})),
    ),
    "an unclosed invoke and value": row(
        block(invoke("read", parameter("path", "plan.md", closer=""), closer=""), shell("ls")),
        *("", PLAN, LISTS),
    ),
    "an unclosed last invoke": row(block(shell("ls", closer="")), "", LISTS),
    "an unclosed value": unclosed(""),
    "an unclosed last value": row(
        block(invoke("read", parameter("path", "plan.md", closer=""))), "", PLAN
    ),
    **{
        f"the closer {closer}": unclosed(closer)
        for closer in (
            *("</@paramter>", "</@param>", "</@parameter", "</@>", "<@/parameter>"),
            *("</parameter>", "</param>", "</|DSML|parameter>", "</path>"),
            "</@parameter></@parameter>",
        )
    },
    "a value closed as an invoke": row(unclosed("</@invoke>")[0][11:], "", BAD),
    "a parameter in the middle of a line": row(
        block(invoke("write", '<@parameter name="path">a ', parameter("content", "hi"))), "", BAD
    ),
    "two values for a parameter": row(
        block(invoke("shell", parameter("command", "ls"), parameter("command", "rm a"))), "", BAD
    ),
    "a call after an unreadable one": row(
        block(shell("ls"), invoke("shell", "cp a b\n"), shell("rm a")), "", LISTS, BAD
    ),
    "closers that end a value early": row(writing("a</@parameter>\n</@invoke>\nb"), "", BAD),
    "a call that may be part of a value": row(writing(f"Say:\n{shell('rm a')}"), "", BAD),
    "an invoke with no name": row(block("<@invoke>\n</@invoke>\n"), "", BAD),
    "a reply that ends in a value": row(f"Wait.{LS[: LS.index('ls<') + 1]}", "Wait.", CUT),
    "an invoke that closes itself": row(block('<@invoke name="finish"/>\n'), "", ("finish", {})),
    "the same with no block": row('<@invoke name="finish" />', "", ("finish", {})),
    "a JSON body": row(block(invoke("read", '{"path": "plan.md"}\n')), "", PLAN),
    "no string attribute": row(
        block(invoke("shell", parameter("command", "42", ""), parameter("timeout", "42", ""))),
        *("", ("shell", {"command": "42", "timeout": 42})),
    ),
    "odd string attributes": row(
        block(
            invoke(
                "write",
                parameter("path", "1.10", ' string="false"'),
                parameter("content", '"a"', " string=yes"),
                parameter("append", "True", " string='False'"),
            ),
            invoke("read", parameter("path", "null", ' string=""'), parameter("lines", "[1, 2]")),
        ),
        "",
        ("write", {"path": "1.10", "content": '"a"', "append": True}),
        ("read", {"path": "null", "lines": [1, 2]}),
    ),
    "parameters without the token": row(
        block(invoke("write", parameter("path", "notes.txt"), parameter("content", "hi"))).replace(
            "@parameter", "parameter"
        ),
        *("", NOTES),
    ),
    "wrapped arguments": row(
        block(
            invoke("read", parameter("arguments", '{"path": "plan.md"}', ' string="false"')),
            invoke("read", parameter("arguments", '{"path": "plan.md"}')),
        ),
        *("", PLAN, PLAN),
    ),
    "a real parameter called arguments": row(
        block(invoke("run", parameter("arguments", '{"a": 1}', ' string="false"'))),
        *("", ("run", {"arguments": {"a": 1}})),
    ),
    "an empty block": row(f"{block()}\nThe total is 42.", "The total is 42."),
    "an empty block inside the answer": row(f"So:{block()}\n42.", "So:\n\n42."),
    "a block that only opens": row("<@tool_calls>\nThe total is 42.", "The total is 42."),
    "a quoted invoke": all_text('Write <@invoke name="shell"> and then </@invoke>, like so.'),
    "a quoted invoke that starts a line": all_text('<@invoke name="shell"> starts a call.'),
    "a quoted invoke that ends the reply": all_text('It starts with <@invoke name="shell">'),
    "a quoted whole call": all_text('End with <@invoke name="finish"/> when done.'),
    "a call in backticks": all_text('Use `<@invoke name="finish"></@invoke>`'),
    "a call in a fence": all_text(f"Like so:\n```xml{RESET}\n```\nSee?"),
    "a block in backticks": all_text(f"Use `{RESET.lstrip()}` for that."),
    "a call in a fence of tildes": all_text(f"~~~{RESET}\n~~~\nSee?"),
    "a call in nested fences": all_text(f"````md\n```{RESET}\n```\n````\nSee?"),
    "a call on a fence's last line": row(f"```\nx\n```{LS.lstrip()}", "```\nx\n```", LISTS),
    "a call after a lone backtick": row(f"It is 5` wide.{LS.lstrip()}", "It is 5` wide.", LISTS),
    "a call after a fence": row(f"```{RESET}\n```{LS}", f"```{RESET}\n```", LISTS),
    "a call after an open fence": row(f"```\nx{LS}", "```\nx", LISTS),
    "function_calls": row(f"Wait.{LS.replace('@tool_calls', '@function_calls')}", "Wait.", LISTS),
    "a block without the token": row(
        f"Wait.{LS.replace('@tool_calls', 'function_calls')}", "Wait.", LISTS
    ),
    "markup with no token at all": all_text(f"Like so:{RESET.replace('@', '')}"),
    "stray closers after a call": row(f"Wait.{LS}\n</@invoke>\n</@tool_calls>", "Wait.", LISTS),
    "stray closers after text": row("Done.\n</@parameter>\n</@invoke></think>", "Done."),
    "text after a call": row(f"Wait.{LS}\nSoon.", "Wait.\n\nSoon.", LISTS),
    "a second think": (f"Hm.</think><think>More.</think>Wait.{LS}", "Hm.More.", "Wait.", [LISTS]),
    "a second think that stays open": row(f"<think>Wait.{LS}", "Wait.", LISTS),
    "a think that opens the reasoning": ("<think>Hm.</think>Yes.", "Hm.", "Yes.", []),
    "think tags named in the answer": all_text("Between <think> and </think> it reasons."),
    "HTML in a value": whole_value("<p>a < b</p>\n</div>\n"),
    "tags without the token in a value": whole_value(
        '<invoke name="x">\n<parameter name="path">b</parameter>\n</invoke>\n</parameter>'
    ),
    "tokens in a value": whole_value("a @ b</think>\n<think>"),
    "tags named in a value": whole_value(
        'Open `<@parameter name="x">`, close with </@parameter> and then </@invoke>.'
    ),
    "a whole block in a value": whole_value(f"Example:{RESET}\nThat is all."),
}


def spelled_row(name, release):
    """The reply in that release's tags; and its reasoning, its content and its calls."""

    def spell(value):
        if isinstance(value, dict):
            return {key: spell(member) for key, member in value.items()}
        if isinstance(value, list | tuple):
            return type(value)(map(spell, value))
        return spelled(value, release) if isinstance(value, str) else value

    text, *meaning = spell(ROWS[name])
    return text, tuple(meaning)
