"""The agent's loop: a reply, its tool calls, their results, and again.

The conversation is a list of token ids to which each step appends. What the model sampled is never
turned into text and back, so the session's cache always holds a prefix of the next prompt.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..engine.session import Session
from ..errors import Error, Interrupted
from . import prompts
from .budget import Budget
from .conversation import Conversation, digest_of
from .reply import Reply
from .store import CACHE, HEAD, Store
from .tools import Tools
from .user import User
from .workspace import Workspace


@dataclass(frozen=True)
class Settings:
    budget: Budget
    max_tokens: int
    """Of one reply."""
    max_steps: int
    """Replies to one message."""
    sampling: Mapping[str, Any]


class Agent:
    def __init__(
        self,
        session: Session,
        state: Conversation,
        workspace: Workspace,
        store: Store,
        user: User,
        settings: Settings,
    ) -> None:
        settings.budget.require_room(state.head)
        self.state, self._session, self._store, self._user = state, session, store, user
        self._settings, self._tools = settings, Tools(workspace, user.check)
        self._tokenizer = session.tokenizer
        if len(state.tokens) > state.head:
            store.read_cache(session, CACHE)
        # A write or a command that was under way at a kill must not happen twice.
        if state.started:
            self._record(prompts.MAY_HAVE_RUN)
        if state.folder != str(workspace.root):
            self._skip_calls()
            state.folder = str(workspace.root)
            state.notes.append(prompts.MOVED.format(state.folder))

    def ask(self, message: str) -> bool:
        """Work on a message from the user. Returns as `work` does."""
        state = self.state
        # An earlier message may be waiting still, if a compaction was stopped.
        message = "\n\n".join(filter(None, [state.message, message]))
        self._settings.budget.require_fit(state.head, len(self._turn([], [message])))
        self._skip_calls()
        state.message = message
        return self.work()

    def work(self) -> bool:
        """Go on until the model has answered, and return True, or until a limit stops it."""
        state = self.state
        state.working = True
        self._save()
        try:
            for _ in range(self._settings.max_steps):
                self._run_calls()
                reply = self._reply()
                if not state.working:
                    return reply.finish_reason == "stop"
            self._user.note("Reached --max-steps. Send a message, or --resume, to go on.")
            return False
        except (Interrupted, Error):
            self._skip_calls()
            state.working = False
            self._save()
            raise

    def compact(self) -> None:
        """Replace all but the system prompt with the model's summary of it."""
        state, budget = self.state, self._settings.budget
        if len(state.tokens) == state.head:
            raise Error("There is nothing to compact yet. Send a message first.")
        self._user.note(f"Compacting {len(state.tokens):,} tokens.")
        self._skip_calls()
        asked = [*state.notes, prompts.ASK_FOR_SUMMARY]
        turn = budget.fitted(
            state.results,
            budget.before_summary(len(state.tokens)),
            lambda results: prompts.turn(
                self._tokenizer, results, asked, False, prompts.SUMMARY_START
            ),
        )
        reply = Reply(self._tokenizer, self._user, thinking=False, summary=True)
        try:
            self._generate(state.tokens + turn, budget.summary, reply)
            if not reply.answer.strip():
                raise Error("The model wrote no summary, so nothing was compacted. Try again.")
        except (Interrupted, Error):
            # The session has read beyond the conversation, and a long trim would recompute.
            self._store.read_cache(self._session, CACHE)
            raise
        notes = [prompts.AFTER_SUMMARY.format(reply.answer.strip())]
        if not state.message:
            notes.append(prompts.LATEST_REQUEST.format(budget.quoted(state.request)))
        self._restart(notes)

    def reset(self) -> None:
        """Forget all but the system prompt."""
        state = self.state
        state.calls, state.request, state.message, state.working = [], "", "", False
        self._restart([])

    def _restart(self, notes: list[str]) -> None:
        state = self.state
        state.tokens, state.results, state.notes = state.tokens[: state.head], [], notes
        self._save()
        self._store.remove(CACHE)

    def _reply(self) -> Reply:
        state, budget = self.state, self._settings.budget
        turn = self._next_turn()
        if len(state.tokens) > state.head and budget.is_full(len(state.tokens) + len(turn)):
            self.compact()
            turn = self._next_turn()
        if len(state.tokens) == state.head:
            self._read_head()
        prompt, most = state.tokens + turn, self._settings.max_tokens
        limit = min(most, budget.for_reply(len(prompt)))
        reply = Reply(self._tokenizer, self._user, state.thinking)
        try:
            self._generate(prompt, limit, reply)
        except (Interrupted, SystemExit, OSError):  # Printing fails once the terminal is closed.
            # Even a reply that had not begun is kept, since the cache holds part of its prompt.
            self._append(prompt, reply)
            raise
        out_of_context = reply.finish_reason == "length" and limit < most
        self._append(prompt, reply, go_on=out_of_context)
        cut = "Reached --max-tokens or --max-context. " if reply.finish_reason == "length" else ""
        self._user.note(f"{cut}{self._session.stats}")
        return reply

    def _generate(self, prompt: list[int], limit: int, reply: Reply) -> None:
        options = {"max_tokens": limit, **self._settings.sampling}
        with (
            contextlib.closing(reply),
            self._user.prefill() as progress,
            contextlib.closing(
                self._session.stream(prompt, progress=progress, **options)
            ) as pieces,
        ):
            for piece in pieces:
                reply.add(piece)
                if not piece.finish_reason:
                    self._user.check()

    def _append(self, prompt: list[int], reply: Reply, go_on: bool = True) -> None:
        state = self.state
        state.tokens, state.request = prompt + reply.tokens, state.message or state.request
        state.results, state.notes, state.message = [], [], ""
        if reply.finish_reason == "stop":
            state.calls = [
                {"name": call.name, "arguments": call.arguments, "error": call.error}
                for call in reply.calls
            ]
            state.working = bool(state.calls)
        else:
            state.tokens += prompts.closing(self._tokenizer, reply.tokens, state.thinking)
            state.notes.append(prompts.TOO_LONG if reply.finish_reason else prompts.CUT_OFF)
            state.working = go_on
        # The ids first: a cache can be computed from them.
        self._save()
        self._store.write_cache(self._session, CACHE)

    def _read_head(self) -> None:
        """Put the system prompt's cache in the session. A long one could not be trimmed to it."""
        if self._store.has(HEAD) and self._store.read_cache(self._session, HEAD):
            return
        with self._user.prefill() as progress:
            self._session.generate(self.state.tokens, max_tokens=0, progress=progress)
        self._store.write_cache(self._session, HEAD)

    def _next_turn(self) -> list[int]:
        state, budget = self.state, self._settings.budget
        texts = list(filter(None, [*state.notes, state.message]))
        room = budget.results + len(self._turn([], texts))
        return budget.fitted(state.results, room, lambda results: self._turn(results, texts))

    def _turn(self, results: Sequence[str], texts: Sequence[str]) -> list[int]:
        return prompts.turn(self._tokenizer, results, texts, self.state.thinking)

    def _run_calls(self) -> None:
        while self.state.calls:
            self._user.check()
            self._run_call(**self.state.calls[0])
        self._user.check()

    def _run_call(self, name: str, arguments: Mapping[str, Any], error: str | None) -> None:
        if error:
            return self._fail(error)
        try:
            action = self._tools.prepare(name, arguments)
        except (Error, OSError, ValueError) as failure:
            return self._fail(str(failure))
        if not self._user.allows(action):
            return self._record(prompts.REFUSED)
        if action.needs:
            self.state.started = True
            self._store.write(self.state)
        try:
            with self._user.idle():
                result = action.run()
        except (Error, OSError, ValueError) as failure:
            return self._fail(str(failure))
        self._record(result)
        self._user.show_result(action, result)

    def _fail(self, cause: str) -> None:
        self._record(result := f"Error: {cause:.2000}")
        self._user.show_result(None, result)

    def _record(self, result: str) -> None:
        """Answer the first call that is waiting."""
        state = self.state
        state.calls, state.results, state.started = state.calls[1:], [*state.results, result], False
        self._store.write(state)

    def _skip_calls(self) -> None:
        state = self.state
        state.results += [prompts.NOT_RUN] * len(state.calls)
        state.calls, state.started = [], False

    def _save(self) -> None:
        self.state.digest = digest_of(self._tokenizer, self.state.tokens)
        self._store.write(self.state)
