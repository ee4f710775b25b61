"""The one parser of the model's replies: reasoning, the answer, and tool calls.

    parser, decoder = ReplyParser(tools, thinking=True), Decoder(tokenizer)
    for piece in session.stream(messages, tools=tools):
        parts = parser.feed(decoder.decode(piece.tokens))
    parts = parser.feed([decoder.flush()]) + parser.finish(piece.finish_reason != "stop")

Reasoning and content come as they are written. Calls come from `finish`, whole or with an `error`.
Nothing depends on how the reply was split, and the work is linear in its length.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby

from .arguments import Tools, schemas_of
from .calls import BEFORE_A_QUOTE, CallReader, ToolCall
from .tags import Item, Lexer, Tag, closes, opens

__all__ = ["Content", "Part", "Reasoning", "ReplyParser", "ToolCall"]

_FENCE = re.compile("`{3,}|~{3,}")
_LINE_START = 32
"""How much of each line is kept, to tell whether it opens or closes a code fence."""


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class Content:
    text: str


Part = Reasoning | Content | ToolCall


class ReplyParser:
    """Parses one reply.

    Args:
        tools: Function schemas, in OpenAI's shape. They give the arguments their types.
        thinking: Whether the reply starts inside its reasoning.
        calls: Whether calls are expected; by default, if there are tools. If not, they are text.
        single: Whether only the first call counts. `done` then says when to stop generating.
    """

    def __init__(
        self,
        tools: Tools | None,
        *,
        thinking: bool,
        calls: bool | None = None,
        single: bool = False,
    ) -> None:
        self._schemas, self._single = schemas_of(tools), single
        self._calls = bool(tools) if calls is None else calls
        self._lexer, self._prose = Lexer(), _Prose(thinking)
        self._held: list[Item] = []
        """From a tag whose meaning depends on what follows it."""
        self._waits_for: str | None = None
        """`word`: the next thing that is not white space; `think`: `</think>`; `end`: the end."""
        self._shape: list[Tag] = []
        """The held tags since the last invoke tag."""
        self._invokes = 0
        self.done = False

    @property
    def in_reasoning(self) -> bool:
        return self._prose.thinking

    def feed(self, pieces: Iterable[str]) -> list[Part]:
        """`pieces` are from `Decoder.decode`, or from `chat.markup` for a reply that is text."""
        for item in self._lexer.feed(pieces):
            if not self.done:
                self._add(item)
        return self._prose.take()

    def finish(self, interrupted: bool = False) -> list[Part]:
        """The rest. `interrupted` says that the model did not end the reply itself."""
        for item in self._lexer.feed((), last=True):
            if not self.done:
                self._add(item)
        items: list[Item] = []
        for is_text, group in groupby(self._held, lambda item: isinstance(item, str)):
            run = list(group)
            items += ["".join(map(str, run))] if is_text else run
        self._held = []
        if interrupted and self._prose.thinking:
            # The model may yet have thought better of a call that it drafted.
            self._prose.write("".join(map(str, items)))
        else:
            self._read(items)
        self._prose.flush()
        return self._prose.take()

    def _add(self, item: Item) -> None:
        prose = self._prose
        if self._waits_for == "word":
            if isinstance(item, str) and item.isspace():
                return self._held.append(item)
            self._decide(item)
        if closes(item, "think") and (prose.thinking or self._waits_for == "think"):
            drafted = self._held[self._waits_for == "think" :]
            prose.end_reasoning("".join(map(str, drafted)))
            self._held, self._waits_for, self._shape, self._invokes = [], None, [], 0
        elif self._waits_for:
            self._hold(item)
        elif self._is_text(item):
            prose.write(str(item))
        else:
            self._waits_for = "word"
            self._hold(item)

    def _hold(self, item: Item) -> None:
        self._held.append(item)
        if not (self._single and isinstance(item, Tag) and item.marked):
            return
        if opens(item, "invoke"):
            self._invokes, self._shape = self._invokes + 1, []
        self._shape.append(item)
        if self._invokes == 1 and item.kind == "invoke" and (item.closing or item.empty):
            # Only a call that is beyond doubt may end the reply early.
            inside = [(tag.kind, tag.closing) for tag in self._shape[1:-1]]
            regular = inside == [("parameter", False), ("parameter", True)] * (len(inside) // 2)
            prose, self._invokes = self._prose, 2
            doubted = prose.thinking or prose.in_code or prose.mid_sentence
            self.done = regular and self._waits_for == "end" and not doubted

    def _decide(self, following: Item) -> None:
        tag, *spaces = self._held
        assert isinstance(tag, Tag)
        gap = "".join(map(str, spaces))
        meaning = self._meaning(tag, gap, following)
        if meaning in ("calls", "reasoning"):
            self._waits_for = "end" if meaning == "calls" else "think"
            return
        self._held, self._waits_for, self._shape, self._invokes = [], None, [], 0
        if meaning == "text":
            self._prose.write(tag.text)
        else:
            self._prose.drop_tag()
        self._prose.write(gap)

    def _is_text(self, item: Item) -> bool:
        if isinstance(item, str):
            return True
        if self._prose.in_code:
            # The model may have left its fence or backtick open, and gone on to a real block.
            return not (self._calls and _opens_marked_block(item))
        if not item.marked:
            return not (self._calls and opens(item, "calls"))
        return item.kind != "think" and not self._calls

    def _meaning(self, tag: Tag, gap: str, following: Item | None) -> str:
        """`calls` or `reasoning` if the tag may open them; or else `text`, or `stray`."""
        if not tag.marked:
            # A block's tag may lack the token, if the call in it has one.
            is_call = isinstance(following, Tag) and following.marked and opens(following, "invoke")
            return "calls" if is_call else "text"
        prose, words = self._prose, following if isinstance(following, str) else ""
        new_line = "\n" in gap + words[: len(words) - len(words.lstrip())]
        in_sentence = bool(words) and not new_line
        if tag.kind == "think":
            if prose.mid_sentence and in_sentence:
                return "text"
            return "stray" if tag.closing or prose.thinking else "reasoning"
        if tag.closing:
            return "text" if prose.thinking or (prose.mid_sentence and in_sentence) else "stray"
        if not words or (tag.kind == "invoke" and words.lstrip().startswith("{")):
            return "calls"
        if tag.kind == "parameter" or prose.mid_sentence or in_sentence:
            return "text"
        return "text" if prose.thinking and tag.kind == "calls" else "calls"

    def _read(self, items: list[Item]) -> None:
        prose, reader, at = self._prose, CallReader(items, self._schemas), 0
        blocks = [n for n, item in enumerate(items) if _opens_marked_block(item)]
        called = False
        while at < len(items):
            item, start, at = items[at], at, at + 1
            if self._is_text(item) or (prose.in_fence and start != blocks[-1]):
                prose.write(str(item))
                continue
            assert isinstance(item, Tag)
            meaning = self._meaning(item, *_what_follows(items, at))
            if meaning == "text":
                prose.write(item.text)
            elif meaning != "calls":
                # A second `<think>` that is never closed opens nothing.
                prose.drop_tag()
            else:
                calls, at = reader.read(start)
                if self._is_quotation(calls, *_what_follows(items, at)):
                    prose.write("".join(map(str, items[start:at])))
                    continue
                prose.add_calls(calls[: 0 if called else 1] if self._single else calls)
                called = called or bool(calls)
                if calls and calls[-1].error:
                    return

    def _is_quotation(self, calls: list[ToolCall], gap: str, following: Item | None) -> bool:
        prose, failed = self._prose, bool(calls and calls[-1].error)
        if prose.in_code:
            return following is not None or failed
        if prose.mid_sentence:
            same_line = isinstance(following, str) and (gap + following).partition("\n")[0].strip()
            if failed or same_line:
                return True
        # In reasoning, only calls that end the reply count.
        return prose.thinking and not failed and following is not None


def _opens_marked_block(item: Item) -> bool:
    return isinstance(item, Tag) and item.marked and opens(item, "calls")


def _what_follows(items: list[Item], at: int) -> tuple[str, Item | None]:
    """The white space at `at`, if it stands alone, and the item after it."""
    first, second, *_ = *items[at : at + 2], None, None
    return (first, second) if isinstance(first, str) and first.isspace() else ("", first)


class _Prose:
    """Collects the parts, and knows enough of Markdown to tell where a tag is being quoted."""

    def __init__(self, thinking: bool) -> None:
        self.thinking = thinking
        self._parts: list[Part] = []
        self._newlines = ""
        """Held back, since the blank line before a block belongs to the block."""
        self._after_block = self._answered = False
        self._start_section()

    def _start_section(self) -> None:
        self._line_start, self._last, self._ticks, self._fence = "", "", 0, ""

    @property
    def in_fence(self) -> bool:
        return bool(self._fence)

    @property
    def in_code(self) -> bool:
        """In a fence, or between backticks."""
        return self.in_fence or self._ticks % 2 == 1

    @property
    def mid_sentence(self) -> bool:
        return bool(self._line_start) and self._last in BEFORE_A_QUOTE

    def write(self, text: str) -> None:
        if self._after_block:
            text = text.lstrip()
            self._after_block = not text
        if not text:
            return
        for n, line in enumerate(text.split("\n")):
            if n:
                self._end_line()
            if len(self._line_start) < _LINE_START:
                self._line_start = (self._line_start + line).lstrip()[:_LINE_START]
            self._ticks += line.count("`")
        self._last, text = text[-1], self._newlines + text
        kept = text.removesuffix("\n").removesuffix("\n")
        self._newlines = text[len(kept) :]
        self._emit(kept)

    def drop_tag(self) -> None:
        """A stray tag goes, with the line break before it."""
        if not self._after_block:
            self._newlines = self._newlines[:-1]

    def add_calls(self, calls: list[ToolCall]) -> None:
        self._parts += calls
        self._newlines = "\n\n" if self._answered else ""
        self._after_block = True
        self._start_section()

    def end_reasoning(self, rest: str) -> None:
        if not self.thinking:
            self.flush()
        self.thinking = True
        self.write(rest)
        self.flush()
        self.thinking = False
        self._start_section()

    def flush(self) -> None:
        self._emit("" if self._after_block else self._newlines)
        self._newlines = ""

    def take(self) -> list[Part]:
        parts, self._parts = self._parts, []
        return parts

    def _end_line(self) -> None:
        """As in CommonMark, only a bare fence of the same kind and no shorter closes one."""
        if fence := _FENCE.match(self._line_start):
            if not self._fence:
                self._fence = fence[0] if fence[0][0] == "~" or self._ticks == fence.end() else ""
            elif fence[0].startswith(self._fence) and fence[0] == self._line_start.rstrip():
                self._fence = ""
        self._line_start, self._ticks = "", 0

    def _emit(self, text: str) -> None:
        if text:
            self._parts.append(Reasoning(text) if self.thinking else Content(text))
            self._answered = self._answered or not self.thinking
