"""The working folder. The file tools reach the disk only through it."""

from __future__ import annotations

import os
import secrets
import stat
from collections.abc import Iterator
from pathlib import Path

from pathspec import GitIgnoreSpec

from ..errors import Error
from ..progress import amount
from .edits import lines_of

MAX_FILE_BYTES = 10**7
PARTIAL = ".partial"

_Rules = list[tuple[Path, GitIgnoreSpec]]


class Workspace:
    def __init__(self, root: Path) -> None:
        self.root = root.resolve()

    def resolve(self, name: str | Path) -> Path:
        """The real path, with every symlink followed, if that is inside the folder."""
        try:
            path = (self.root / name).resolve()
        except (ValueError, RuntimeError) as error:
            raise Error(f"{str(name)!r:.200} is not a usable path: {error}.") from None
        # At a loop of symlinks `resolve` may give up, and leave the links after it in the path.
        if not path.is_relative_to(self.root) or any(p.is_symlink() for p in (path, *path.parents)):
            raise Error(
                f"{name} is outside the working folder, or leads out of it through a symlink. "
                f"Use a path inside {self.root}."
            )
        return path

    def name(self, path: Path) -> str:
        return str(path.relative_to(self.root))

    def read_bytes(self, path: Path) -> bytes:
        name = self.name(path)
        if not path.exists():
            raise Error(f"{name} does not exist. Use list to find it.")
        if not path.is_file():
            raise Error(f"{name} is not a regular file. For a folder, use list.")
        if (size := path.stat().st_size) > MAX_FILE_BYTES:
            raise Error(f"{name} is too large, at {amount(size)}. Use shell for a part.")
        return path.read_bytes()

    def read(self, path: Path) -> str:
        """The text of a resolved path, from which `write` would give back the same bytes."""
        if b"\0" in (data := self.read_bytes(path)):
            raise Error(
                f"{self.name(path)} holds zero bytes, so it is binary or UTF-16. "
                "Use shell to inspect it, or to convert it with iconv."
            )
        return data.decode(errors="surrogateescape")

    def before_write(self, path: Path) -> str | None:
        """The text that a write to a resolved path would replace, or None for a new file."""
        # A hook or a setting there would run a command that nobody approved.
        if ".git" in (part.casefold() for part in path.relative_to(self.root).parts):
            raise Error(f"{self.name(path)} belongs to git. Change it with a git command.")
        if not path.exists():
            return None
        if not path.stat().st_mode & stat.S_IWUSR:
            raise Error(f"{self.name(path)} is read-only. Ask the user whether it may be changed.")
        return self.read(path)

    def write(self, path: Path, text: str, replaces: str | None) -> None:
        """Write `text`, if the file is still as it was when the user was shown the change."""
        if self.resolve(path) != path or self.before_write(path) != replaces:
            raise Error(f"{self.name(path)} changed meanwhile, and was left alone. Read it again.")
        path.parent.mkdir(parents=True, exist_ok=True)
        replace_file(path, text.encode(errors="surrogateescape"))

    def entries(self, folder: Path, recursive: bool) -> Iterator[Path]:
        """What a resolved folder holds, less what git ignores. Symlinks are not entered."""
        above = [parent for parent in reversed(folder.parents) if parent.is_relative_to(self.root)]
        rules = [rule for parent in above for rule in self._rules(parent)]
        # Whoever names an ignored folder wants to see inside it.
        return self._walk(folder, [] if _ignored(folder, rules) else rules, recursive)

    def _walk(self, folder: Path, rules: _Rules, recursive: bool) -> Iterator[Path]:
        rules = rules + self._rules(folder)
        for path in sorted(folder.iterdir()):
            if path.name != ".git" and not _ignored(path, rules):
                yield path
                if recursive and is_folder(path) and os.access(path, os.R_OK | os.X_OK):
                    yield from self._walk(path, rules, recursive)

    def _rules(self, folder: Path) -> _Rules:
        try:
            lines = lines_of(self.read(self.resolve(folder / ".gitignore")))
            return [(folder, GitIgnoreSpec.from_lines(lines))]
        except (Error, OSError, ValueError):
            return []


def is_folder(path: Path) -> bool:
    return not path.is_symlink() and path.is_dir()


def replace_file(path: Path, data: bytes, mode: int = 0o666) -> None:
    """Write in one step. A file that exists keeps its permissions; a new one gets `mode`."""
    partial = path.with_name(f".{secrets.token_hex(8)}{PARTIAL}")
    try:
        with open(os.open(partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            if path.exists():
                os.fchmod(file.fileno(), stat.S_IMODE(path.stat().st_mode))
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def _ignored(path: Path, rules: _Rules) -> bool:
    """The nearest .gitignore that has a pattern for it decides."""
    slash = "/" if is_folder(path) else ""
    for folder, spec in reversed(rules):
        if (verdict := spec.check_file(f"{path.relative_to(folder)}{slash}").include) is not None:
            return verdict
    return False
