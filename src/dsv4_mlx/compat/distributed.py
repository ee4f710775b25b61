"""One model over several processes, in the two ways that mlx-lm's `sharded_load` asks for.

Every rank makes the same calls with the same tokens, and gets the same logits.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.switch_layers import SwitchLinear

from ..cache import LayerCache, Step
from ..checkpoint.matching import Entry, Groups, match
from ..checkpoint.slots import slots_of
from ..config import LayerPlan
from ..errors import Error
from ..formats.matrix import Matrix
from ..layers.attention import Attention
from ..layers.block import Block
from ..layers.experts import MoE
from ..layers.linear import matrix_of, module_for
from ..models import Model, Model41
from ..ops.hyper_mix import Streams
from ..runner.runner import Driver

Group = mx.distributed.Group


class Absent(nn.Module):
    """In place of a layer whose files this rank lacks. A pipeline needs only its own layers'."""

    def __init__(self, plan: LayerPlan, problem: str) -> None:
        super().__init__()
        self.plan, self.problem = plan, problem

    def __call__(self, *_: Any) -> Streams:
        raise Error(self.problem)


def match_present(model: Model, groups: Groups) -> list[Entry]:
    """As `match`, for `sharded_load`, which builds the model before it fetches any weights, and
    again with only this rank's files. Layers that are not whole become `Absent`.
    """
    slots = slots_of(model)
    try:
        return match(groups, slots, model.config)
    except Error:
        if groups and mx.distributed.init().size() == 1:
            raise

    def part_of(path: str) -> str:
        return path.split(".")[1] if path.startswith("layers.") else ""

    entries, problems, model.mtp = [], {}, []
    for part in {part_of(slot.path) for slot in slots}:
        held = {p: g for p, g in groups.items() if part_of(p) == part}
        wanted = [s for s in slots if part_of(s.path) == part and not s.path.startswith("mtp.")]
        try:
            entries += match(held, wanted, model.config)
        except Error as error:
            problems[part] = str(error)
    for number, layer in enumerate(model.layers):
        if problem := problems.get(str(number), problems.get("")):
            model.layers[number] = Absent(layer.plan, problem)
    return entries


def shard(model: Model, group: Group) -> None:
    """Keep this rank's share of every layer's attention heads and of every expert's width."""
    size = group.size()
    if size == 1:
        return
    _check_version(model)
    if model.config.o_groups % size:
        raise Error(
            f"Tensor parallelism needs the number of ranks ({size}) to divide o_groups "
            f"({model.config.o_groups}). Change the number, or use --pipeline."
        )
    for layer in model.layers:
        if isinstance(layer, Absent):
            raise Error(layer.problem)
        attn, ffn = layer.attn, layer.ffn
        # An output group reads only its own heads, so a rank keeps whole groups.
        cuts = [(attn, "wq_b", 0), (attn, "wo_a", 0), (attn, "wo_b", -1)]
        for experts in (ffn.experts, ffn.shared_experts):
            cuts += [(experts, "w1", -2), (experts, "w3", -2), (experts, "w2", -1)]
        for owner, name, axis in cuts:
            owner[name] = _share_of(owner[name], name, axis, group)
        attn.attn_sink = mx.contiguous(mx.split(attn.attn_sink, size)[group.rank()])
        attn.groups //= size
        attn.__class__, ffn.__class__ = _ShardedAttention, _ShardedMoE
        attn.ranks = ffn.ranks = group
    _distribute(model)


def _share_of(module: nn.Module, name: str, axis: int, group: Group) -> nn.Module:
    matrix, size = matrix_of(module), group.size()
    if matrix is None:
        raise Error(f"{name} has an adapter, which cannot be sharded. Fuse it first.")
    if any(plane.shape[axis] % size for plane in matrix.planes):
        raise Error(
            f"{name} cannot be cut into {size} equal parts of whole quantisation groups. "
            "Use fewer ranks, or --pipeline."
        )
    # Copies, so that the rest of each tensor is freed as soon as it has been read.
    planes = (mx.contiguous(mx.split(plane, size, axis)[group.rank()]) for plane in matrix.planes)
    kind = SwitchLinear if matrix.planes[0].ndim == 3 else nn.Linear
    return module_for(Matrix(matrix.format, tuple(planes)), kind).eval()


class _ShardedAttention(Attention):
    def __call__(self, x: mx.array, step: Step, cache: LayerCache) -> mx.array:
        return mx.distributed.all_sum(super().__call__(x, step, cache), group=self.ranks)


class _ShardedMoE(MoE):
    def __call__(self, x: mx.array, step: Step) -> mx.array:
        return mx.distributed.all_sum(super().__call__(x, step), group=self.ranks)


class Trunk:
    """What mlx-lm expects to find at `model.model`."""

    def __init__(self, model: Model) -> None:
        self._model = model

    def __iter__(self) -> Iterator[str]:
        return iter(self._model)

    @property
    def layers(self) -> list[Block]:
        return self._model.layers

    @property
    def start_idx(self) -> int:
        return getattr(self._model, "first_layer", 0)

    @property
    def end_idx(self) -> int:
        return self.start_idx + len(self.layers)

    def pipeline(self, group: Group) -> None:
        """Keep this rank's run of layers. As in mlx-lm, rank 0 has the last."""
        model, size, count = self._model, group.size(), len(self.layers)
        if size == 1:
            return
        _check_version(model)
        if size > count:
            raise Error(f"A pipeline of {count} layers takes at most {count} ranks, not {size}.")
        stage = size - 1 - group.rank()
        model.first_layer = count * stage // size
        model.layers = layers = model.layers[model.first_layer : count * (stage + 1) // size]
        for layer in layers:
            if not isinstance(layer, Absent):
                layer.__class__, layer.ranks = _StagedBlock, group
                layer.receives, layer.sends = stage > 0 and layer is layers[0], layer is layers[-1]
        _distribute(model)


class _StagedBlock(Block):
    def __call__(self, streams: Streams, step: Step, cache: LayerCache) -> Streams:
        group, rank = self.ranks, self.ranks.rank()
        if self.receives:
            words = mx.distributed.recv_like(_pack(streams), rank + 1, group=group)
            streams = _unpack(words, streams)
        streams = super().__call__(streams, step, cache)
        if not self.sends:
            return streams
        words = _pack(streams)
        if rank:
            sent = mx.distributed.send(words, rank - 1, group=group)
            words = mx.depends(mx.zeros_like(words), sent)
        # Adding the other ranks' zeros hands the last stage's streams to all.
        return _unpack(mx.distributed.all_sum(words, group=group), streams)


def _pack(streams: Streams) -> mx.array:
    """One message, since two of them could be sent and received in different orders."""
    return mx.concatenate([mx.contiguous(part).flatten().view(mx.int32) for part in streams])


def _unpack(words: mx.array, like: Streams) -> Streams:
    ends = list(itertools.accumulate(part.nbytes // 4 for part in like))
    parts = zip(mx.split(words, ends[:-1]), like, strict=True)
    return Streams(*(part.view(other.dtype).reshape(other.shape) for part, other in parts))


class _Lockstep(Driver):
    """Starts each pass at once. Left lazy, ranks could exchange two passes in different orders,
    or one of them could skip an exchange that its own cache does not depend on.
    """

    def feed(
        self, model: Model, tokens: mx.array, cache: list[LayerCache] | None
    ) -> tuple[mx.array, mx.array]:
        if model.training:
            raise Error(
                "A sharded model cannot be trained. Call model.eval(), or train on whole copies."
            )
        return super().feed(model, tokens, model.make_cache() if cache is None else cache)

    def _chunk(
        self, model: Model, tokens: mx.array, cache: list[LayerCache], early: bool
    ) -> tuple[mx.array, mx.array]:
        logits, features = super()._chunk(model, tokens, cache, early)
        mx.async_eval(features)
        return logits, features


def _check_version(model: Model) -> None:
    if isinstance(model, Model41):
        raise Error("V4.1 cannot be split over machines. Run it on one, from a smaller checkpoint.")


def _distribute(model: Model) -> None:
    # A drafter would be a whole layer on every rank, and mlx-lm never calls it.
    model.mtp, model._driver = [], _Lockstep()
