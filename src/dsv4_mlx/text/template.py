"""The chat format in the shapes that mlx-lm asks for: a renderer and a tool parser."""

from __future__ import annotations

import re
import sys
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from ..errors import Error
from .chat import OPTIONS, Messages, markup, pieces
from .releases import END_THINK, RELEASES, Release
from .replies import ReplyParser, ToolCall

_FIRST_INVOKE = re.compile(r"\s*<[^<>]{0,20}invoke")


@dataclass(frozen=True)
class Template:
    release: Release

    def __call__(self, conversation: Messages, **given: Any) -> str:
        return "".join(self.pieces(conversation, **given))

    def pieces(self, conversation: Messages, **given: Any) -> list[str]:
        """As with a Jinja template, unknown options are ignored and there is no generation
        prompt unless `add_generation_prompt` is set.
        """
        options: dict[str, Any] = {"release": self.release.name, "add_generation_prompt": False}
        options |= {name: given[name] for name in OPTIONS if given.get(name) is not None}
        # DeepSeek's encoder and vLLM have their own names for the switch.
        if (mode := given.get("thinking_mode")) is not None:
            if mode not in ("thinking", "chat"):
                raise Error(f"{mode!r:.40} is not a thinking_mode. Use thinking or chat.")
            options["enable_thinking"] = mode == "thinking"
        elif given.get("thinking") is not None:
            options["enable_thinking"] = bool(given["thinking"])
        return pieces(conversation, **options)


@dataclass(frozen=True)
class ToolParser:
    release: Release

    def __call__(self, text: str, tools: Any = None) -> list[dict[str, Any]]:
        """The calls in a reply, or in the inside of a block, which is what mlx-lm passes.

        One that is cut short or ambiguous is left out, as is one that was drafted in reasoning.
        """
        calls = _whole_calls(self.start + text if _FIRST_INVOKE.match(text) else text, tools, False)
        # Text does not say whether thinking was on, but a `</think>` outside any value does.
        if text.count(END_THINK) > str(calls).count(END_THINK):
            calls = _whole_calls(text, tools, True)
        if not calls:
            raise ValueError(f"There is no complete tool call in {text!r:.80}.")
        return calls

    @property
    def start(self) -> str:
        return f"<{self.release.calls}>"

    @property
    def end(self) -> str:
        return f"</{self.release.calls}>"

    @property
    def response_format(self) -> dict[str, Any]:
        """Makes mlx-lm's server treat the blank line before the calls as part of their tag.

        Left in the content, it would be rendered twice when the client sends the turn back.
        """
        edges = [(f"\n\n{self.start}", "tool"), (self.start, "tool")]
        return {"transitions": {"normal": edges}}


def _whole_calls(text: str, tools: Any, thinking: bool) -> list[dict[str, Any]]:
    parser = ReplyParser(tools, thinking=thinking, calls=True)
    return [
        {"name": part.name, "arguments": part.arguments}
        for part in [*parser.feed(markup(text)), *parser.finish()]
        if isinstance(part, ToolCall) and not part.error
    ]


def tokenizer_defaults(release: Release) -> dict[str, str]:
    """The tokenizer config that makes `mlx_lm.load` use the modules that `install` registers."""
    name = "deepseek_" + re.sub(r"\W", "_", release.name)
    return {"chat_template_type": name, "tool_parser_type": name}


def install() -> None:
    """Put each release's renderer and parser where mlx-lm imports them from."""
    for release in RELEASES.values():
        name, parser = tokenizer_defaults(release)["chat_template_type"], ToolParser(release)
        for package in ("chat_templates", "tool_parsers"):
            module = ModuleType(f"mlx_lm.{package}.{name}")
            vars(module).update(
                apply_chat_template=Template(release),
                RESPONSE_FORMAT=parser.response_format,
                parse_tool_call=parser,
                tool_call_start=parser.start,
                tool_call_end=parser.end,
            )
            sys.modules[module.__name__] = module
