"""The tools as the model sees them, and the `Action` that a call of one stands for."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

from ..errors import Error
from . import edits, files, shell
from .workspace import Workspace

Permission = Literal["write", "command"]
MAX_TIMEOUT = 3600


class _Parameter(NamedTuple):
    kind: type
    description: str
    default: Any = None
    """None if it is required."""


_PATH = _Parameter(str, "Relative to the working folder")
_FOLDER = _Parameter(str, "Default: the working folder", ".")
_GLOB = _Parameter(str, "Only paths that match, such as *.py or src/**/test_*", "")
_TOOLS: dict[str, tuple[str, dict[str, _Parameter]]] = {
    "read": (
        "Read a text file. Each line starts with its number and a tab, which are not in the file.",
        {
            "path": _PATH,
            "start_line": _Parameter(int, "Default: 1", 1),
            "lines": _Parameter(int, "How many. Default: as many as fit", 10**9),
        },
    ),
    "list": (
        "List a folder, or with glob find files at any depth. Skips what git ignores.",
        {"path": _FOLDER, "glob": _GLOB},
    ),
    "search": (
        "Find the lines that match a pattern, in a file or a folder. Skips what git ignores.",
        {"pattern": _Parameter(str, "A Python regular expression"), "path": _FOLDER, "glob": _GLOB},
    ),
    "write": (
        "Create a file, or replace all of one.",
        {"path": _PATH, "content": _Parameter(str, "The whole text")},
    ),
    "edit": (
        "Replace exact text in a file.",
        {
            "path": _PATH,
            "old": _Parameter(str, "Must occur once, unless replace_all is set"),
            "new": _Parameter(str, "What takes its place"),
            "replace_all": _Parameter(bool, "Default: false", False),
        },
    ),
    "shell": (
        "Run a command in a new bash, in the working folder, with no input. "
        "Background jobs end with it.",
        {
            "command": _Parameter(str, "The command line"),
            "timeout": _Parameter(int, f"Seconds. Default: 120, at most {MAX_TIMEOUT}", 120),
        },
    ),
}
_JSON_TYPES = {str: "string", int: "integer", bool: "boolean"}

SCHEMAS = [
    {
        "name": name,
        "description": description,
        "parameters": {
            "type": "object",
            "properties": {
                key: {"type": _JSON_TYPES[parameter.kind], "description": parameter.description}
                for key, parameter in parameters.items()
            },
            "required": [key for key, parameter in parameters.items() if parameter.default is None],
        },
    }
    for name, (description, parameters) in _TOOLS.items()
]


@dataclass(frozen=True)
class Action:
    """A call that has been checked. Nothing happens until `run`."""

    title: str
    run: Callable[[], str]
    needs: Permission | None = None
    preview: Sequence[str] = ()
    """The lines of the diff or of the command, for the user to approve."""


class Tools:
    """`check` is called often during long work, and may raise to stop it."""

    def __init__(self, workspace: Workspace, check: Callable[[], None]) -> None:
        self._workspace, self._check = workspace, check

    def prepare(self, name: str, arguments: Mapping[str, Any]) -> Action:
        checked = _checked(name, arguments)
        if "path" in checked:
            checked["path"] = self._workspace.resolve(checked["path"])
        actions: dict[str, Callable[..., Action]] = {
            "read": self._read,
            "list": self._list,
            "search": self._search,
            "write": self._write,
            "edit": self._edit,
            "shell": self._shell,
        }
        return actions[name](**checked)

    def _read(self, path: Path, start_line: int, lines: int) -> Action:
        run = partial(files.read, self._workspace, path, start_line, lines)
        return Action(f"read {self._workspace.name(path)}", run)

    def _list(self, path: Path, glob: str) -> Action:
        run = partial(files.listing, self._workspace, path, glob, self._check)
        return Action(f"list {self._workspace.name(path)} {glob}".rstrip(), run)

    def _search(self, pattern: str, path: Path, glob: str) -> Action:
        run = partial(files.search, self._workspace, path, pattern, glob, self._check)
        return Action(f"search {self._workspace.name(path)} for {pattern}", run)

    def _write(self, path: Path, content: str) -> Action:
        before = self._workspace.before_write(path)
        return self._change(path, before, edits.rewritten(before or "", content))

    def _edit(self, path: Path, old: str, new: str, replace_all: bool) -> Action:
        if (before := self._workspace.before_write(path)) is None:
            raise Error(f"{self._workspace.name(path)} does not exist. Use write to create it.")
        return self._change(path, before, edits.edited(before, old, new, replace_all))

    def _change(self, path: Path, before: str | None, after: str) -> Action:
        name = self._workspace.name(path)
        if after == before:
            return Action(f"write {name}", lambda: f"{name} has that text already.")

        def run() -> str:
            self._workspace.write(path, after, before)
            return f"Wrote {name}."

        title = f"{'create' if before is None else 'change'} {name}"
        return Action(title, run, "write", edits.diff(before or "", after))

    def _shell(self, command: str, timeout: int) -> Action:
        if not command.strip():
            raise Error("command is empty. Give a command line.")
        timeout = min(timeout, MAX_TIMEOUT)
        run = partial(shell.run, command, self._workspace.root, timeout, self._check)
        return Action(f"run, for at most {timeout} s", run, "command", command.split("\n"))


def _checked(name: str, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments with their defaults, if they fit the tool's schema."""
    if name not in _TOOLS:
        raise Error(f"There is no tool {name!r:.60}. Use {', '.join(_TOOLS)}.")
    parameters = _TOOLS[name][1]
    checked: dict[str, Any] = {}
    if unknown := arguments.keys() - parameters.keys():
        raise Error(f"{name} has no parameter {min(unknown)!r:.60}. Use {', '.join(parameters)}.")
    for key, (kind, _, default) in parameters.items():
        value: Any = default if arguments.get(key) is None else arguments[key]
        if value is None:
            raise Error(f"{name} needs the parameter {key}. Call it again with that.")
        if (type(value) is int and value < 1) or type(value) is not kind:
            wanted = "an integer of at least 1" if kind is int else f"a {_JSON_TYPES[kind]}"
            raise Error(f"{key} is {value!r:.60}. Give {wanted}.")
        checked[key] = value
    return checked
