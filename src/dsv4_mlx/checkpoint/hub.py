"""A repository on the Hugging Face Hub, whose headers are read before anything is downloaded."""

from __future__ import annotations

import glob
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import huggingface_hub as hub
from huggingface_hub import constants, errors
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

from ..errors import Error
from ..progress import amount, say
from .folder import Folder

_READ_AHEAD = 1 << 18
_PATIENCE = 2.0
"""After this many seconds without an answer, the user is told what is being waited for."""


class Unavailable(Error):
    """The hub did not give what was asked for, so an earlier download may stand in for it."""


class Repository(Folder):
    def __init__(self, repo: str, revision: str | None) -> None:
        self.repo, self.revision = repo, revision
        timeout = constants.HF_HUB_ETAG_TIMEOUT
        notice = threading.Timer(_PATIENCE, say, [f"Waiting for the hub to list {repo}..."])
        notice.start()
        try:
            with self._explained():
                info = hub.model_info(repo, revision=revision, files_metadata=True, timeout=timeout)
        finally:
            notice.cancel()
        # Reading by commit leaves the cache's branches where they are, on what was downloaded.
        self._commit = info.sha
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

    def require_access(self, name: str) -> None:
        """A gated repository lists its files to anybody, and refuses only when one is asked for."""
        with self._explained():
            hub.get_hf_file_metadata(hub.hf_hub_url(self.repo, name, revision=self._commit))

    def _open(self, name: str) -> IO[bytes]:
        with self._explained():
            cached = hub.try_to_load_from_cache(self.repo, name, revision=self._commit)
            if isinstance(cached, str):
                return open(cached, "rb")
            if name.endswith(".json"):
                return open(hub.hf_hub_download(self.repo, name, revision=self._commit), "rb")
            if self._sizes[name]:
                self._require_ranges(name)
            path = f"{self.repo}/{name}"
            return self._files.open(path, revision=self._commit, block_size=_READ_AHEAD)

    def _require_ranges(self, name: str) -> None:
        """Refuse a mirror that ignores `Range`, without reading the body of its reply.

        `HfFileSystem` would hold that reply, a whole shard, in memory and take it for the range.
        """
        url = hub.hf_hub_url(self.repo, name, revision=self._commit)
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
            # The client knows which files an earlier commit left in the cache unchanged.
            plans = {
                name: hub.hf_hub_download(self.repo, name, revision=self._commit, dry_run=True)
                for name in names
            }
            if size := sum(self._sizes[name] for name, plan in plans.items() if plan.will_download):
                self._announce(size)
            path = hub.snapshot_download(self.repo, revision=self.revision, allow_patterns=patterns)
        return Path(path)

    def _announce(self, size: int) -> None:
        cache = cache_folder()
        free = shutil.disk_usage(next(p for p in (cache, *cache.parents) if p.exists())).free
        if size > free:
            raise Error(
                f"{self.repo} has {amount(size)} to download, but the disk of {cache} has only "
                f"{amount(free)} free. Make room, or set HF_HUB_CACHE to a folder on another disk."
            )
        say(f"Downloading {amount(size)} from {self.repo} to {cache} ({amount(free)} free)")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except Error:
            raise
        except errors.GatedRepoError:
            raise Unavailable(
                f"{self.repo} is gated. Accept its terms on the hub, then run `hf auth login`."
            ) from None
        except errors.RevisionNotFoundError:
            raise Unavailable(
                f"{self.repo} has no revision {self.revision!r}. Give a branch, tag or commit."
            ) from None
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            raise Unavailable(
                f"{self.repo} is neither a path here nor a repository on the hub. "
                "Check the spelling; for a private repository, run `hf auth login`."
            ) from None
        # The client's transport errors share no base class, and change with its HTTP library.
        except Exception as error:
            raise Unavailable(
                f"Cannot fetch {self.repo} from the hub: {str(error) or type(error).__name__}. "
                "Check the connection and the free disk space, or give a local path."
            ) from error


class Snapshot(Folder):
    """The files of one commit that are in the hub's local cache."""

    def names(self) -> list[str]:
        return sorted(str(p.relative_to(self.path)) for p in self.path.rglob("*") if p.is_file())


def snapshots(repo: str, revision: str | None) -> list[Snapshot]:
    """The cached commits that may stand in for `revision`, the likeliest first.

    Any download from a repository moves the cache's `main` to the newest commit, and leaves the
    files that came before under theirs. So for `main` the other commits count too, newest first.
    """
    root = cache_folder() / repo_folder_name(repo_id=repo, repo_type="model")
    ref = root / "refs" / (revision or constants.DEFAULT_REVISION)
    commit = ref.read_text().strip() if ref.is_file() else revision
    paths = [path for path in root.glob("snapshots/*") if path.is_dir()]
    if revision not in (None, constants.DEFAULT_REVISION) or not ref.is_file():
        paths = [path for path in paths if path.name == commit]
    paths.sort(key=lambda path: (path.name != commit, -path.stat().st_mtime))
    return list(map(Snapshot, paths))


def cache_folder() -> Path:
    return Path(constants.HF_HUB_CACHE).expanduser().resolve()
