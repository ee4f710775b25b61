"""How often each expert has been used of late. It decides evictions, and outlives the process."""

from __future__ import annotations

import contextlib
import json
import os
import time
from pathlib import Path
from tempfile import NamedTemporaryFile

import numpy as np

HALF_LIFE = 64
"""In tokens."""
_SAVE_SECONDS = 60
_VERSION = 1


class Usage:
    def __init__(self, layers: int, experts: int, path: Path) -> None:
        self.scores, self._path = np.zeros((layers, experts)), path
        self._saved, self._unsaved = time.monotonic(), False
        # The file only saves time, so one that is missing or damaged is a cold start.
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            saved = json.loads(path.read_bytes())
            scores = np.array(saved["scores"], float)
            fits = saved["version"] == _VERSION and scores.shape == self.scores.shape
            if fits and np.isfinite(scores).all() and scores.min() >= 0:
                self.scores[:] = scores

    def note(self, layer: int, counts: np.ndarray, tokens: int) -> None:
        """So many tokens chose each expert so many times. A long turn counts as a half-life."""
        self.scores[layer, : len(counts)] += counts * min(HALF_LIFE / tokens, 1)
        self._unsaved = True

    def age(self, tokens: int) -> None:
        self.scores *= 0.5 ** min(tokens / HALF_LIFE, 1)
        if time.monotonic() - self._saved > _SAVE_SECONDS:
            self.save()

    def save(self) -> None:
        if not self._unsaved:
            return
        self._saved, self._unsaved = time.monotonic(), False
        with contextlib.suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with NamedTemporaryFile("w", dir=self._path.parent, delete=False) as file:
                file.write(json.dumps({"version": _VERSION, "scores": self.scores.tolist()}))
            os.replace(file.name, self._path)
