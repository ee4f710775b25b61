"""A repository on the Hugging Face Hub, whose headers are read before anything is downloaded."""

from __future__ import annotations

import glob
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import huggingface_hub as hub
from huggingface_hub import errors
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

from ..errors import Error
from .folder import Folder

_READ_AHEAD = 1 << 18


class Unreachable(Error):
    """The hub did not answer, so an earlier download may stand in for it."""


class Repository(Folder):
    def __init__(self, repo: str, revision: str | None) -> None:
        self.repo, self.revision = repo, revision
        with self._explained():
            info = hub.HfApi().model_info(repo, revision=revision, files_metadata=True)
        self._sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}
        # fsspec would otherwise share one instance, and its stale listings, across the process.
        self._files = hub.HfFileSystem(skip_instance_cache=True)

    def __str__(self) -> str:
        return self.repo

    def label(self, name: str) -> str:
        return f"{self.repo}:{name}"

    def names(self) -> list[str]:
        return sorted(self._sizes)

    def size(self, name: str) -> int | None:
        return self._sizes.get(name)

    def _open(self, name: str) -> IO[bytes]:
        with self._explained():
            if name.endswith(".json"):
                return open(hub.hf_hub_download(self.repo, name, revision=self.revision), "rb")
            if self._sizes[name]:
                self._require_ranges(name)
            path = f"{self.repo}/{name}"
            return self._files.open(path, revision=self.revision, block_size=_READ_AHEAD)

    def _require_ranges(self, name: str) -> None:
        """Refuse a mirror that ignores `Range`, without reading the body of its reply.

        `HfFileSystem` would hold that reply, a whole shard, in memory and take it for the range.
        """
        url = hub.hf_hub_url(self.repo, name, revision=self.revision)
        headers = build_hf_headers() | {"Range": "bytes=0-0"}
        with hub.get_session().stream("GET", url, headers=headers, timeout=60) as response:
            hf_raise_for_status(response)
            if response.status_code != 206:
                raise OSError("the server does not send parts of files")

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


class Snapshot(Folder):
    """The files of a repository that are in the hub's local cache."""

    def names(self) -> list[str]:
        return sorted(str(p.relative_to(self.path)) for p in self.path.rglob("*") if p.is_file())


def downloaded(repo: str, revision: str | None) -> Snapshot | None:
    """The repository's folder in the hub's local cache, however few of its files are there."""
    try:
        # Ignoring every file stops the client from insisting on those that were never wanted.
        path = hub.snapshot_download(
            repo, revision=revision, local_files_only=True, ignore_patterns="*"
        )
    except errors.LocalEntryNotFoundError:
        return None
    return Snapshot(Path(path))
