"""A repository on the Hugging Face Hub, read in place or downloaded in part."""

from __future__ import annotations

import glob
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

from ..errors import Error
from .folder import Folder


class Unreachable(Error):
    """The hub did not answer, so an earlier download may stand in for it."""


class Repository(Folder):
    def __init__(self, repo: str, revision: str | None) -> None:
        self.repo, self.revision = repo, revision
        with self._explained():
            info = hub.HfApi().model_info(repo, revision=revision, files_metadata=True)
        self._sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}

    def __str__(self) -> str:
        return self.repo

    def label(self, name: str) -> str:
        return f"{self.repo}:{name}"

    def names(self) -> list[str]:
        return sorted(self._sizes)

    def size(self, name: str) -> int | None:
        return self._sizes.get(name)

    def _open(self, name: str) -> IO[bytes]:
        if name.endswith(".json"):
            with self._explained():
                return open(hub.hf_hub_download(self.repo, name, revision=self.revision), "rb")
        url = hub.hf_hub_url(self.repo, name, revision=self.revision)
        return io.BufferedReader(_Ranges(url, self._sizes[name]), buffer_size=1 << 18)

    @contextmanager
    def open(self, name: str) -> Iterator[tuple[IO[bytes], int]]:
        with super().open(name) as opened, self._explained():
            yield opened

    def download(self, names: list[str]) -> Path:
        """Fetch exactly these files, unless the hub's cache has them. It shows its own progress."""
        patterns = [glob.escape(name) for name in names]
        with self._explained():
            path = hub.snapshot_download(self.repo, revision=self.revision, allow_patterns=patterns)
        return Path(path)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Error:
            raise
        except errors.GatedRepoError:
            raise Error(
                f"{self.repo} is gated. Accept its terms on the hub, then run `hf auth login`."
            ) from None
        except errors.RevisionNotFoundError:
            raise Error(
                f"{self.repo} has no revision {self.revision!r}. Give a branch, tag or commit."
            ) from None
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            raise Error(
                f"{self.repo} is neither a path here nor a repository on the hub. "
                "Check the spelling; for a private repository, run `hf auth login`."
            ) from None
        # The client's transport errors share no base class, and change with its HTTP library.
        except Exception as error:
            raise Unreachable(
                f"Cannot fetch {self.repo} from the hub: {str(error) or type(error).__name__}. "
                "Check the connection and the free disk space, or give a local path."
            ) from error


class _Ranges(io.RawIOBase):
    """A file on the hub, of which only the parts that are read get fetched."""

    def __init__(self, url: str, size: int) -> None:
        self._url, self._size, self._at = url, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def readinto(self, buffer: Any) -> int:
        count = min(len(buffer), self._size - self._at)
        if count <= 0:
            return 0
        headers = build_hf_headers() | {"Range": f"bytes={self._at}-{self._at + count - 1}"}
        with hub.get_session().stream("GET", self._url, headers=headers, timeout=60) as response:
            hf_raise_for_status(response)
            # Any other answer is the whole file.
            if response.status_code != 206 and count < self._size:
                raise OSError("the server does not send parts of files")
            data = response.read()
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)


class Snapshot(Folder):
    """What earlier downloads left of a repository."""

    def names(self) -> list[str]:
        return sorted(str(p.relative_to(self.path)) for p in self.path.rglob("*") if p.is_file())


def downloaded(repo: str, revision: str | None) -> Snapshot | None:
    # `snapshot_download` would insist on files that were never wanted.
    root = Path(hub.constants.HF_HUB_CACHE) / f"models--{repo.replace('/', '--')}"
    reference = root / "refs" / (revision or "main")
    commit = reference.read_text().strip() if reference.is_file() else revision
    path = root / "snapshots" / (commit or "")
    return Snapshot(path) if commit and path.is_dir() else None
