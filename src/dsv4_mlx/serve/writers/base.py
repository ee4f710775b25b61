"""What the three APIs' replies share: blocks of reasoning and of text, calls, and an ending."""

from __future__ import annotations

import json
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from ..exchange import event
from ..readers.conversation import CUT_ARGUMENTS
from ..readers.tools import CUSTOM_INPUT, Tool
from ..refusal import Refusal
from .choices import Choices, Usage

Json = dict[str, Any]
Kind = Literal["reasoning", "text"]
Ending = Literal["stop", "stop_string", "calls", "length", "context"]
"""`length` is the request's limit or a call cut short, and `context` is a full context."""


@dataclass(frozen=True)
class Call:
    id: str
    tool: Tool
    arguments: Json | None
    """None if the call was cut short."""

    @property
    def json(self) -> str:
        if self.arguments is None:
            return CUT_ARGUMENTS
        return json.dumps(self.arguments, ensure_ascii=False)

    @property
    def text(self) -> str:
        """A custom tool's input. The model may have given its one parameter another name."""
        given = self.arguments or {}
        value = given.get(CUSTOM_INPUT, next(iter(given.values()), ""))
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


class Writer(ABC):
    """Each method adds to what `take` gives. `usage` is read as it stands at that time."""

    id_prefix: str

    def __init__(
        self, body: Mapping[str, Any], model: str, thinking: bool, usage: Usage, choices: Choices
    ) -> None:
        self._body, self._model, self._thinking, self._usage = body, model, thinking, usage
        self._stream = body.get("stream", False)
        self._id, self._created = self.id_prefix + choices.id, choices.created
        self._choices, self._index = choices, choices.join(usage)
        self._scores: dict[Kind, list[Json]] = {"reasoning": [], "text": []}
        """Log probabilities that wait for the text of their tokens."""
        self._unsent: list[str] = []
        self._started = False
        self._open: Kind | None = None
        self._texts: list[str] = []
        """Of the open block."""

    def take(self) -> str:
        text, self._unsent = "".join(self._unsent), []
        return text

    def start(self) -> None:
        if not self._started:
            self._started = True
            self._start()

    def keep_alive(self) -> None:
        """An event, since some clients do not count a comment as a sign of life."""
        self.start()
        self._keep_alive()

    def write(self, kind: Kind, text: str) -> None:
        if not text:
            return
        if kind != self._open:
            self._close("stop")
            self._open = kind
            self._open_block(kind)
        self._texts.append(text)
        self._delta(kind, text)

    def score(self, kind: Kind, entry: Json) -> None:
        self._scores[kind].append(entry)

    def call(self, call: Call) -> None:
        self._close("calls")
        self._call(call)

    def end(self, ending: Ending, stop_string: str | None = None) -> None:
        self._close(ending)
        whole = self._end(ending, stop_string)
        if whole and not self._stream:
            self._unsent.append(json.dumps(whole))

    def fail(self, refusal: Refusal) -> None:
        self._emit(refusal.body())

    def _close(self, ending: Ending) -> None:
        if self._open:
            self._close_block(self._open, "".join(self._texts), ending)
        self._open, self._texts = None, []

    def _take_scores(self, kind: Kind) -> list[Json]:
        scores, self._scores[kind] = self._scores[kind], []
        return scores

    def _emit(self, data: Json, name: str | None = None) -> None:
        if self._stream:
            self._unsent.append(event(json.dumps(data, separators=(",", ":")), name))

    @abstractmethod
    def _start(self) -> None: ...

    @abstractmethod
    def _keep_alive(self) -> None: ...

    @abstractmethod
    def _open_block(self, kind: Kind) -> None: ...

    @abstractmethod
    def _delta(self, kind: Kind, text: str) -> None: ...

    @abstractmethod
    def _close_block(self, kind: Kind, text: str, ending: Ending) -> None:
        """`ending` is the reply's, or `calls` before a call, or `stop` before another block."""

    @abstractmethod
    def _call(self, call: Call) -> None: ...

    @abstractmethod
    def _end(self, ending: Ending, stop_string: str | None) -> Json | None:
        """Emits the last events, and returns the whole reply, unless other choices go on."""
