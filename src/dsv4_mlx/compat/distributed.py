"""One model over several processes, in the two ways that mlx-lm's `sharded_load` asks for.

Every rank makes the same calls with the same tokens, and gets the same logits.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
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
from ..layers.linear import matrix_of, module_for
from ..models import Model
from ..models.registry import variant_for
from ..ops.hyper_mix import Streams
from ..runner.protocol import Carry, Output, Runnable
from ..runner.runner import Runner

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
    _check_variant(model)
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
        layer.sharding_group = group
    _distribute(model, _Lockstep())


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


class Trunk:
    """What mlx-lm expects to find at `model.model`."""

    def __init__(self, model: Model) -> None:
        self._model = model

    def __iter__(self) -> Iterator[str]:
        return iter(self._model)

    @property
    def layers(self) -> list[nn.Module]:
        return self._model.layers

    @property
    def start_idx(self) -> int:
        return self._model.first_layer

    @property
    def end_idx(self) -> int:
        return self.start_idx + len(self.layers)

    def pipeline(self, group: Group) -> None:
        """Keep this rank's run of layers. As in mlx-lm, rank 0 has the last."""
        model, size, count = self._model, group.size(), len(self.layers)
        if size == 1:
            return
        _check_variant(model)
        if size > count:
            raise Error(f"A pipeline of {count} layers takes at most {count} ranks, not {size}.")
        stage = size - 1 - group.rank()
        model.first_layer = count * stage // size
        model.layers = model.layers[model.first_layer : count * (stage + 1) // size]
        _distribute(model, _Pipeline(group))


def _pack(streams: Streams) -> mx.array:
    """One message, since two of them could be sent and received in different orders."""
    return mx.concatenate([mx.contiguous(part).flatten().view(mx.int32) for part in streams])


def _unpack(words: mx.array, like: Streams) -> Streams:
    ends = list(itertools.accumulate(part.nbytes // 4 for part in like))
    parts = zip(mx.split(words, ends[:-1]), like, strict=True)
    return Streams(*(part.view(other.dtype).reshape(other.shape) for part, other in parts))


class _Lockstep(Runner):
    """Starts each pass at once. Left lazy, ranks could exchange two passes in different orders,
    or one of them could skip an exchange that its own cache does not depend on.
    """

    def read(
        self,
        model: Runnable,
        tokens: mx.array,
        cache: list[LayerCache] | None,
        hidden_layers: tuple[int, ...],
    ) -> Output:
        if model.training:
            raise Error(
                "A sharded model cannot be trained. Call model.eval(), or train on whole copies."
            )
        cache = model.make_cache() if cache is None else cache
        return super().read(model, tokens, cache, hidden_layers)

    def _chunk(self, *args: Any) -> Output:
        output = super()._chunk(*args)
        mx.async_eval(output.hidden)
        return output


class _Pipeline(_Lockstep):
    """Runs this rank's layers between a receive and a send.

    Each exchange is evaluated by itself, with nothing else queued. Otherwise a command buffer would
    wait on the GPU for another machine, and macOS kills one that takes more than a few seconds.
    """

    def __init__(self, group: Group) -> None:
        super().__init__()
        self._group = group

    def __deepcopy__(self, memo: dict[int, Any]) -> Runner:
        return _Pipeline(self._group)

    def _compiles(self, *_: Any) -> bool:
        return False

    def _forward(self, model: Runnable, step: Step, cache: list[LayerCache]) -> Output:
        group, rank = self._group, self._group.rank()
        for layer in model.layers:
            if isinstance(layer, Absent):
                raise Error(layer.problem)  # Before this rank starts to wait for another.
        streams = model.forward(step, cache, layers=range(0), head=False).streams
        if rank < group.size() - 1:
            received = _alone(mx.distributed.recv_like, _pack(streams), rank + 1, group=group)
            streams = _unpack(received, streams)
        words = _pack(model.forward(step, cache, Carry(streams), head=False).streams)
        if rank:
            words = mx.zeros_like(_alone(mx.distributed.send, words, rank - 1, group=group))
        # Adding the other ranks' zeros hands the last stage's streams to all.
        streams = _unpack(_alone(mx.distributed.all_sum, words, group=group), streams)
        return model.forward(step, cache, Carry(streams), range(0)).output()


def _alone(
    exchange: Callable[..., mx.array], words: mx.array, *args: int, group: Group
) -> mx.array:
    mx.eval(words)
    mx.eval(result := exchange(words, *args, group=group))
    return result


def _check_variant(model: Model) -> None:
    if not (variant := variant_for(model.config)).shards:
        raise Error(
            f"{variant.name} cannot be split over machines. "
            "Run it on one, from a smaller checkpoint."
        )


def _distribute(model: Model, runner: Runner) -> None:
    # A drafter would be a whole layer on every rank, and mlx-lm never calls it.
    model.mtp, model.runner = [], runner
