"""A synthetic trace of V4 Flash's routing, since random weights route evenly and real ones do not.

No real trace is published. Here an expert's chance grows with its rank in ds4's list of the most
used experts, and with how recently it was chosen. The two strengths are fitted to what other
engines report: each layer's hit rate in an LRU cache of 1,152 experts, and 90% with half cached.
"""

from __future__ import annotations

from collections import OrderedDict
from pathlib import Path

import numpy as np

LAYERS, EXPERTS, USED = 43, 256, 6
WARM_UP = 300
"""Tokens that fill a cache, and are left out of its hit rate."""

_SMALL_CACHE, _HALF_CACHE, _HALF_HITS = 1152, LAYERS * EXPERTS // 2, 0.9
_FADING = 0.8
_ROUNDS = 12


def fitted(folder: Path, tokens: int) -> np.ndarray:
    """`[WARM_UP + tokens, layers, used]`. `folder` holds the two published tables."""
    hot = np.loadtxt(folder / "v4-flash-hot-experts.csv", int, delimiter=",", skiprows=1)
    wanted = np.loadtxt(folder / "v4-flash-misses-by-layer.csv", delimiter=",", skiprows=1)[:, 2]
    places = np.full((LAYERS, EXPERTS), len(hot))
    places[hot[:, 0], hot[:, 1]] = np.arange(len(hot))
    popularity = -np.log1p(places.argsort(kind="stable").argsort())
    # How sharply each layer prefers some experts, and how much of that is owed to popularity.
    sharpness, lasting = np.ones(LAYERS), 0.5
    for _ in range(_ROUNDS):
        trace = _draw(popularity, sharpness, lasting, WARM_UP + 200)
        sharpness *= np.exp(1.2 * (wanted - lru_hits(trace, _SMALL_CACHE)))
        lasting = np.clip(lasting + 3 * (_HALF_HITS - lru_hits(trace, _HALF_CACHE).mean()), 0, 1)
    trace = _draw(popularity, sharpness, lasting, WARM_UP + tokens)
    small, half = lru_hits(trace, _SMALL_CACHE), lru_hits(trace, _HALF_CACHE)
    print(
        f"Synthetic routing. LRU hits: {small.mean():.0%} with a tenth cached (reported: "
        f"{wanted.mean():.0%}; no layer off by more than {abs(small - wanted).max():.0%}), "
        f"{half.mean():.0%} with half (reported: {_HALF_HITS:.0%})"
    )
    return trace


def _draw(popularity: np.ndarray, sharpness: np.ndarray, lasting: float, count: int) -> np.ndarray:
    random, recency, trace = np.random.default_rng(0), np.zeros(popularity.shape), []
    for _ in range(count):
        liking = 2 * lasting * popularity + 8 * (1 - lasting) * recency
        noisy = sharpness[:, None] * liking + random.gumbel(size=liking.shape)
        trace.append(np.argpartition(-noisy, USED)[:, :USED])
        recency *= _FADING
        np.put_along_axis(recency, trace[-1], 1, axis=1)
    return np.array(trace, np.int32)


def lru_hits(trace: np.ndarray, slots: int) -> np.ndarray:
    """Each layer's hit rate, in one cache for all of them."""
    cache: OrderedDict[int, None] = OrderedDict()
    keys, hits = trace + EXPERTS * np.arange(trace.shape[1])[:, None], []
    for key in keys.ravel().tolist():
        hits.append(key in cache)
        cache[key] = None
        cache.move_to_end(key)
        if len(cache) > slots:
            cache.popitem(last=False)
    return np.reshape(hits, trace.shape)[WARM_UP:].mean(axis=(0, 2))
