"""Decides whether a model streams its experts on this machine, and how many it keeps in memory."""

from __future__ import annotations

import math
from collections import Counter
from numbers import Real
from typing import NamedTuple

from ..checkpoint import memory
from ..checkpoint.catalogue import CATALOGUE, Listed
from ..checkpoint.matching import Entry
from ..errors import Error
from ..models import Model
from ..progress import amount
from .sources import LayerExperts, is_streamed, layers_of

_SHORT_CONTEXT = 4096
_WORKING_BYTES_PER_WIDTH = 6e9 / 4096
"""Left for the KV cache, a prompt's residual streams and scratch memory: 6 GB for Flash."""


class Needs(NamedTuple):
    """What a model takes, in bytes."""

    dense: float
    """All the weights that are not routed experts, and a short KV cache."""
    experts: float
    layer: float
    """The experts of one layer, which a long prompt needs together."""
    width: int
    """The model's hidden size."""

    @classmethod
    def of_listed(cls, listed: Listed) -> Needs:
        experts = listed.experts * 1e9
        return cls(listed.weights * 1e9 - experts, experts, experts / listed.layers, listed.width)

    def room_for_experts(self, capacity: float) -> float:
        return capacity - self.dense - min(self._working, capacity / 4)

    @property
    def _working(self) -> float:
        # The second bound is for toy models, whose scratch memory is not in step with their width.
        return min(self.width * _WORKING_BYTES_PER_WIDTH, self.experts / 8)

    def fits(self, capacity: float) -> bool:
        return self.dense + self.experts <= capacity

    def runs(self, capacity: float) -> bool:
        return capacity >= self.least

    @property
    def least(self) -> float:
        """The smallest capacity on which it runs, resident or streamed."""
        held = self.dense + self.layer
        streamed = held + min(self._working, held / 3)
        return min(streamed, self.dense + self.experts)


class Budget:
    """Works from a checkpoint's headers alone. `model` and `entries` are a `build.skeleton`."""

    def __init__(self, label: str, model: Model, entries: list[Entry]) -> None:
        self.label, self.layers = label, layers_of(entries)
        self.used = model.config.num_experts_per_tok
        self._dense = sum(memory.entry_bytes(e) for e in entries if not is_streamed(e))
        self._largest = {x.layout: x for x in sorted(self.layers, key=lambda x: x.count)}
        self.needs = Needs(
            self._dense + memory.cache_bytes(model, _SHORT_CONTEXT),
            sum(layer.nbytes for layer in self.layers),
            sum(layer.nbytes for layer in self._largest.values()),
            model.config.hidden_size,
        )

    def slots(self, expert_cache_gb: float | None) -> dict[str, int] | None:
        """How many experts of each layout to keep, or None if the whole model stays in memory."""
        room, needs = memory.capacity(), self.needs
        if expert_cache_gb is None:
            if not needs.runs(room.nbytes):
                raise self._too_large(room)
            return self.slots_within(room.nbytes)
        least = sum(self.used * layer.slot_bytes for layer in self._largest.values())
        if (nbytes := min(round(expert_cache_gb * 1e9), needs.experts)) < least:
            raise Error(
                f"An expert cache of {expert_cache_gb:g} GB cannot hold the experts that one token "
                f"uses in one layer. Give it at least {_rounded_up(least / 1e9):g} GB."
            )
        if needs.dense + nbytes > room.nbytes:
            if not needs.runs(room.nbytes):
                raise self._too_large(room)
            raise Error(
                f"{self.label} needs {amount(needs.dense)} beside an expert cache of "
                f"{amount(nbytes)}, but this machine has {amount(room.nbytes)} ({room.what}). "
                "Ask for a smaller expert cache, or give no size to get the largest that fits."
            )
        return self.divide(nbytes)

    def slots_within(self, capacity: float) -> dict[str, int] | None:
        """As many as that capacity has room for, or None if it holds the whole model."""
        if self.needs.fits(capacity):
            return None
        return self.divide(max(self.needs.room_for_experts(capacity), self.needs.layer))

    def divide(self, nbytes: float) -> dict[str, int]:
        """Share so many bytes among the layouts, in proportion to their experts."""
        sizes = {key: layer.slot_bytes for key, layer in self._largest.items()}
        totals: Counter[str] = Counter()
        for layer in self.layers:
            totals[layer.layout] += layer.count
        # Even a rare layout first gets room for two whole layers, or one, if that can be had.
        for whole in (2, 1, 0):
            slots = {
                key: min(max(whole * layer.count, self.used), totals[key])
                for key, layer in self._largest.items()
            }
            if (taken := self.nbytes(slots)) <= nbytes:
                break
        share = max(nbytes - taken, 0) / max(self.needs.experts - taken, 1)
        return {key: slots[key] + int(min(share, 1) * (totals[key] - slots[key])) for key in sizes}

    def nbytes(self, slots: dict[str, int]) -> int:
        return sum(count * self._largest[key].slot_bytes for key, count in slots.items())

    def like(self, layout: str) -> LayerExperts:
        """The largest layer of that layout."""
        return self._largest[layout]

    def _too_large(self, room: memory.Capacity) -> Error:
        needs = self.needs
        return Error(
            f"{self.label} needs {amount(self._dense + needs.experts)} for its weights, and "
            f"{amount(needs.least)} even with its experts streamed from disk, but this machine has "
            f"{amount(room.nbytes)} ({room.what}). {advice(needs, room)} "
            f"To try anyway, set {memory.OVERRIDE}={math.ceil(needs.least / 1e9)}."
        )


def advice(needs: Needs, room: memory.Capacity) -> str:
    """What does work on a machine that is too small for a model, even streamed."""
    if room.raised and needs.runs(room.raised):
        return f"It runs after `{room.command}`, which lasts until the next restart."
    for listed in CATALOGUE.values():
        if Needs.of_listed(listed).runs(room.nbytes):
            return (
                f"{listed.name} runs here ({listed.about}; {listed.download} GB to download). "
                "`dsv4 models` says which others do."
            )
    return "No published checkpoint runs in so little. Only the demo model does."


def check_size(expert_cache_gb: object) -> None:
    if expert_cache_gb is not None and (
        isinstance(expert_cache_gb, bool)
        or not isinstance(expert_cache_gb, Real)
        or not 0 <= float(expert_cache_gb) < 1e9
    ):
        raise Error(
            f"expert_cache_gb is {expert_cache_gb!r:.40}. Pass a number of gigabytes, such as 30, "
            "or None to stream experts only if they do not fit."
        )


def _rounded_up(value: float) -> float:
    """To two significant digits."""
    unit = 10 ** (math.floor(math.log10(value)) - 1)
    return math.ceil(value / unit) * unit
