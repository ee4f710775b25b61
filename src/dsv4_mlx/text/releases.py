"""What differs in the chat format from one release to the next. The wording is DeepSeek's.

There are three: V4's preview, V4's update named 0731 after its date, and V4.1. Pro 0813 and
Vision-Exp have 0731's format, and V4.1's update 1017 has V4.1's.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..errors import Error

BOS = "<｜begin▁of▁sentence｜>"
EOS = "<｜end▁of▁sentence｜>"
SYSTEM = "<｜System｜>"
USER = "<｜User｜>"
ASSISTANT = "<｜Assistant｜>"
REMINDER = "<｜latest_reminder｜>"
THINK, END_THINK = "<think>", "</think>"
IMAGE = "<｜deepseek_image｜>"
DSML = "｜DSML｜"
"""The token that starts the name of every tag in a tool call."""
TASKS = {
    name: f"<｜{name}｜>"
    for name in ("action", "query", "authority", "domain", "title", "read_url")
}
"""Tokens that ask for a short answer of a fixed kind, such as a title, in place of a reply."""

_ABSOLUTE = (
    "Reasoning Effort: Absolute maximum with no shortcuts permitted.\n"
    "You MUST be very thorough in your thinking and comprehensively decompose the problem to "
    "resolve the root cause, rigorously stress-testing your logic against all potential paths, "
    "edge cases, and adversarial scenarios.\n"
    "Explicitly write out your entire deliberation process, documenting every intermediate step, "
    "considered alternative, and rejected hypothesis to ensure absolutely no assumption is left "
    "unchecked.\n\n"
)
_BEYOND = (
    "Reasoning Effort: Beyond maximum — exhaustive, relentless, and uncompromising.\n"
    "You MUST reason with the utmost depth and rigor, leaving absolutely nothing to chance: "
    "exhaustively decompose the problem into its most fundamental components, trace every causal "
    "chain to its root, and resolve the underlying cause rather than any surface symptom.\n"
    "Do not stop reasoning until you have independently verified the solution from multiple "
    "angles and are certain that no assumption remains unchecked and no error remains "
    "undiscovered.\n\n"
)
_NUMBERED = (
    "Reasoning Effort: {} (range 1-100, the higher the value, the more thorough the reasoning)\n\n"
)
# Other APIs' names, read as deepseek-recipe reads them.
_EFFORT_ALIASES = {"minimal": "low", "medium": "high", "xhigh": "high"}

_TOOLS = """## Tools

You have access to a set of tools to help answer the user's question. You can invoke tools by \
writing a "<{calls}>" block like the following:

<{calls}>
<{invoke} name="$TOOL_NAME">
<{parameter} name="$PARAMETER_NAME" string="true|false">$PARAMETER_VALUE</{parameter}>
...
</{invoke}>
<{invoke} name="$TOOL_NAME2">
...
</{invoke}>
</{calls}>

String parameters should be specified as is and set `string="true"`. For all other types \
(numbers, booleans, arrays, objects), pass the value in JSON format and set `string="false"`.

If thinking_mode is enabled (triggered by <think>), you MUST output your complete reasoning \
inside <think>...</think> BEFORE any tool calls or final response.

Otherwise, output directly after </think> with tool calls or final response.

### Available Tool Schemas

"""
BEFORE_SCHEMA = (
    "## Response Format:\n\nYou MUST strictly adhere to the following schema to reply:\n"
)
AFTER_TOOLS = (
    "\n\nYou MUST strictly follow the above defined tool name and parameter schemas to invoke "
    "tool calls.\n"
)


@dataclass(frozen=True)
class Release:
    name: str
    efforts: Mapping[str, str]
    """The text that opens a thinking prompt, by the effort's name."""
    default_effort: str
    numbered_efforts: bool = False
    system_token: bool = False
    """System text has a token of its own, and so may come anywhere."""
    images: bool = False
    calls: str = f"{DSML}tool_calls"
    invoke: str = f"{DSML}invoke"
    parameter: str = f"{DSML}parameter"
    namespace_mark: str = "__"
    """Between a namespace's name and that of a tool in it."""

    @property
    def before_tools(self) -> str:
        return _TOOLS.format(calls=self.calls, invoke=self.invoke, parameter=self.parameter)

    def effort_text(self, effort: str | int | None) -> str:
        effort = self.default_effort if effort is None else effort
        if (
            isinstance(effort, str)
            and (name := _EFFORT_ALIASES.get(effort, effort)) in self.efforts
        ):
            return self.efforts[name]
        if self.numbered_efforts and type(effort) is int and 1 <= effort <= 100:
            return _NUMBERED.format(effort)
        numbers = ", or a number from 1 to 100" if self.numbered_efforts else ""
        raise Error(
            f"{effort!r:.40} is not a reasoning effort of {self.name}. "
            f"Use {', '.join(self.efforts)}{numbers}."
        )


PREVIEW = Release("v4-preview", {"low": "", "high": "", "max": _ABSOLUTE}, "high")
V4_0731 = Release("v4-0731", {"low": "", "high": _ABSOLUTE, "max": _BEYOND}, "low")
V41 = Release(
    "v4.1",
    {name: _NUMBERED.format(n) for name, n in {"low": 50, "high": 75, "max": 100}.items()},
    "high",
    numbered_efforts=True,
    system_token=True,
    images=True,
    calls=f"{DSML} calls",
    invoke=f"{DSML} invoke",
    parameter=f"{DSML} parameter",
    namespace_mark="::",
)
RELEASES = {release.name: release for release in (PREVIEW, V4_0731, V41)}


def named(name: str) -> Release:
    if not isinstance(name, str) or name not in RELEASES:
        raise Error(f"{name!r:.40} is not a chat format. Use {', '.join(RELEASES)}.")
    return RELEASES[name]


def detect(metadata: Mapping[str, Any], label: str = "") -> Release:
    """From config.json or a GGUF's keys. No key names the release, so this infers it."""
    if metadata.get("model_type", metadata.get("general.architecture")) in (
        "deepseek_v41",
        "deepseek41",
    ):
        return V41
    ratios = metadata.get("compress_ratios", metadata.get("deepseek4.attention.compress_ratios"))
    layers = metadata.get("num_hidden_layers", metadata.get("deepseek4.block_count"))
    # The DSpark drafter came with 0731. Its three blocks each add an entry to compress_ratios,
    # where the preview's MTP head adds one.
    spare = len(ratios) - layers if isinstance(ratios, list) and type(layers) is int else 0
    # In the hub's cache, a model's folder is named for its commit, and its name is two levels up.
    label = re.sub(r"/snapshots/[0-9a-f]{40}$", "", label.rstrip("/"))
    names = f"{metadata.get('general.name')} {label.rpartition('/')[2]}"
    dated = re.search(r"(?<![0-9a-f])(0731|0813)(?![0-9a-f])|(?i:vision[- ]exp)", names)
    return V4_0731 if metadata.get("dspark_block_size") or spare > 1 or dated else PREVIEW
