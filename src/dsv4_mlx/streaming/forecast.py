"""How a checkpoint would run on this machine, for `dsv4 info`: resident, streamed or not at all."""

from __future__ import annotations

from typing import Any

from ..checkpoint import hub, memory
from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.matching import Entry
from ..checkpoint.summary import bytes_per_token
from ..models import Model
from . import speed
from .budget import Budget, advice


def forecast(
    checkpoint: Checkpoint, model: Model, entries: list[Entry], expert_cache_gb: float | None
) -> dict[str, Any]:
    """`model` and `entries` are a `build.skeleton`. It decides just as `load` would."""
    budget, room = Budget(str(checkpoint), model, entries), memory.capacity()
    needs = budget.needs
    runs = expert_cache_gb is not None or needs.runs(room.nbytes)
    slots = budget.slots(expert_cache_gb) if runs else None
    kept = slots and budget.nbytes(slots)
    return {
        "runs": "streamed" if slots else "resident" if runs else "no",
        "expert_bytes": round(needs.experts),
        "expert_cache_bytes": kept,
        "least_bytes": round(needs.least),
        "advice": None if runs else advice(needs, room),
        "estimate": _estimate(checkpoint, model, entries, budget, kept) if kept else None,
        "wired_limit": _wired_limit(budget, room),
    }


def _wired_limit(budget: Budget, room: memory.Capacity) -> dict[str, Any] | None:
    """On a Mac whose GPU could be given more: the command, and what the model then keeps."""
    if not room.raised or not budget.needs.runs(room.raised):
        return None
    slots = budget.slots_within(room.raised)
    return {
        "command": room.command,
        "available_bytes": int(room.raised),
        "expert_cache_bytes": slots and budget.nbytes(slots),
    }


def _estimate(
    checkpoint: Checkpoint, model: Model, entries: list[Entry], budget: Budget, kept: int
) -> dict[str, Any] | None:
    folder, layers = checkpoint.folder, budget.layers
    if isinstance(folder, hub.Repository):
        disk = speed.empty_disk_speed(hub.cache_folder())
    else:
        disk = speed.disk_speed(folder.path, [each for layer in layers for each in layer.tensors])
    if disk is None:
        return None
    token = speed.Token(
        sum(map(bytes_per_token, entries)),
        sum(budget.used * layer.slot_bytes for layer in layers),
        len(layers),
        any(plan.hashed for plan in model.config.plans),
    )
    share, bandwidth = kept / budget.needs.experts, speed.memory_speed()
    computing = token.resident_seconds(bandwidth) if bandwidth else 0
    return {
        "decode_tps": 1 / (computing + token.streaming_seconds(share, disk)),
        "hit_rate": token.hit_rate(share),
        "disk_bytes_per_second": round(disk),
        "memory_bytes_per_second": bandwidth and round(bandwidth),
    }
