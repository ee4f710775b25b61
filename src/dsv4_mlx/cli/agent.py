"""A coding agent that works in the current folder. It asks before each write or command."""

from __future__ import annotations

import argparse
import os
import signal
import sys
from pathlib import Path

from ..agent import prompts, store
from ..agent.budget import Budget
from ..agent.conversation import Conversation
from ..agent.loop import Agent, Settings
from ..agent.tools import Permission
from ..agent.workspace import Workspace
from ..backend.residency import KeepAlive
from ..engine.session import Session
from ..errors import Error, Interrupted
from ..text import releases
from ..text.corpus import decode_text
from .agent_user import Terminal
from .chat_options import add_chat_options, chat_options, reply_length
from .keyboard import Keyboard, is_command, not_a_command
from .options import add_model_options, add_sampling_options, number
from .screen import note
from .sessions import add_session_options, session_from
from .signals import Signals

HELP = """\
/compact        replace the conversation with a summary of it
/reset          forget all but the system prompt
/think on|off   reason before answering, or not
/quit           leave, as Ctrl-D does
Put several lines between two lines of \"\"\". Start with // to send a leading /.
Ctrl-C stops a reply or a command."""
_COMMANDS = ("/compact", "/reset", "/think on", "/think off", "/help", "/quit")
_LATEST = True
"""The value of --resume when it names no folder."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--prompt", "-p", help="work on this, and leave; - reads stdin")
    parser.add_argument("--allow-writes", action="store_true", help="change files without asking")
    parser.add_argument(
        "--allow-commands",
        action="store_true",
        help="run commands without asking; they can do all that you can",
    )
    start = parser.add_mutually_exclusive_group()
    start.add_argument(
        "--save", type=_path, metavar="FOLDER", help="a new one (default: in ~/.dsv4/agent)"
    )
    start.add_argument(
        "--resume",
        type=_path,
        nargs="?",
        const=_LATEST,
        metavar="FOLDER",
        help="go on with a saved conversation (default: the latest in the current folder)",
    )
    parser.add_argument("--system-prompt", help="added to the agent's own")
    parser.add_argument(
        "--max-context",
        type=number(int, 2048),
        default=131072,
        help="in tokens; the conversation is compacted to stay within it (default: %(default)s)",
    )
    parser.add_argument(
        "--max-steps",
        type=number(int, 1),
        default=100,
        help="replies to one message (default: %(default)s)",
    )
    add_model_options(parser)
    add_sampling_options(parser, max_tokens=200)
    add_chat_options(parser)
    add_session_options(parser)


def run(args: argparse.Namespace) -> int:
    # All that can be refused is refused before the model loads, which can take minutes.
    if args.prompt == "-":
        args.prompt = decode_text(sys.stdin.buffer.read(), "The prompt")
    if args.prompt is not None and not args.prompt.strip():
        raise Error("--prompt is empty. Say what the agent should do.")
    if args.resume and (args.system_prompt or args.reasoning_effort is not None):
        raise Error(
            "The system prompt and the reasoning effort are part of a saved conversation. "
            "Leave those flags out, or start a new one."
        )
    workspace = Workspace(Path.cwd())
    with _store(args, workspace) as saved:
        state = saved.read() if args.resume else None
        store.prune_caches(args.cache_gb * 1e9, keep=saved.folder)
        session = session_from(args)
        state = _conversation(args, session, workspace, state)
        signals, keep_alive = (
            Signals(signal.SIGTERM, signal.SIGHUP),
            KeepAlive(session.model.backend),
        )
        keyboard = Keyboard(signals, keep_alive, _COMMANDS)
        flags: dict[Permission, bool] = {"write": args.allow_writes, "command": args.allow_commands}
        user = Terminal(keyboard, signals, keep_alive, {kind for kind in flags if flags[kind]})
        agent = Agent(session, state, workspace, saved, user, _settings(args, session))
        session._warm_up()
        note(f"Working in {workspace.root}. The conversation is saved in {saved.folder}.")
        with signals:
            if args.prompt is None:
                return _converse(agent, keyboard)
            try:
                return 0 if agent.ask(args.prompt) else 1
            except Interrupted:
                note("Stopped.")
                return 130


def _converse(agent: Agent, keyboard: Keyboard) -> int:
    def attempt(text: str | None) -> bool:
        try:
            if text is None:
                note("Going on with the unfinished work.")
                return agent.work()
            if is_command(text):
                _command(agent, text)
            elif text.strip():
                return agent.ask(text.removeprefix("/"))
        except Interrupted:
            note("Stopped.")
        except Error as error:
            if not keyboard.interactive:
                raise
            note(f"dsv4: {error}")
        return True

    finished = attempt(None) if agent.state.working else True
    for text in keyboard.messages():
        finished &= attempt(text)
    return 0 if finished or keyboard.interactive else 1


def _command(agent: Agent, text: str) -> None:
    match text.split():
        case ["/compact"]:
            agent.compact()
        case ["/reset"]:
            agent.reset()
        case ["/think", "on" | "off" as state]:
            agent.state.thinking = state == "on"
        case ["/help"]:
            note(HELP)
        case _:
            raise not_a_command(text)


def _path(text: str) -> Path:
    return Path(os.path.expanduser(text))


def _store(args: argparse.Namespace, workspace: Workspace) -> store.Store:
    if not args.resume:
        return store.Store.create(args.save or store.new_folder(workspace.root))
    saved = store.Store(
        store.latest_folder(workspace.root) if args.resume is _LATEST else args.resume
    )
    saved.read()  # Taking its lock would leave a file in a folder that was named by mistake.
    return saved


def _conversation(
    args: argparse.Namespace, session: Session, workspace: Workspace, saved: Conversation | None
) -> Conversation:
    options = chat_options(args, session.tokenizer)
    if saved is None:
        head = prompts.head(session.tokenizer, workspace, args.system_prompt, **options)
        release, thinking = options["release"], options["enable_thinking"]
        return Conversation(str(workspace.root), release, thinking, head, len(head))
    saved.require_readable_by(session.tokenizer, releases.named(options["release"]))
    if args.thinking is not None:
        saved.thinking = args.thinking
    return saved


def _settings(args: argparse.Namespace, session: Session) -> Settings:
    context = min(args.max_context, session.model.config.max_position_embeddings)
    sampling = {"temp": args.temp, "top_p": args.top_p, "seed": args.seed}
    return Settings(Budget(context), reply_length(args), args.max_steps, sampling)
