"""Runs a sample model under any table: what it would launch, whether that is right, how fast."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import mlx.core as mx

from ..backend import Backend, Op, Size, checks
from ..backend.dry_run import Call, DryRun
from ..backend.tuning import Tuning
from ..bench.measure import filled_cache
from ..bench.timing import outline_pass
from ..cache import fork
from ..formats.draw import Draw
from ..models import Model
from .sample import Sample


class Workload(NamedTuple):
    name: str
    tokens: int
    """In each pass."""
    passes: int
    """In one timing. Each reads the tokens that the one before predicted, as in decoding."""
    weight: float
    """How much it counts where a change helps one workload and hurts another."""
    repeats: int = 1
    """How often a pass goes through the sample's layers. More dilute a step's fixed costs."""

    def in_proportion(self) -> Workload:
        """The same work with the head after every time through the layers, as in the model."""
        return self._replace(passes=self.passes * self.repeats, repeats=1)


# A host's speed changes from one moment to the next, so two tables take many short turns.
WORKLOADS = (
    Workload("decode", 1, 4, 8, repeats=3),
    Workload("verify 2 tokens", 2, 2, 1),
    Workload("verify 6 tokens", 6, 2, 2),
    Workload("verify 16 tokens", 16, 1, 1),
    Workload("40-token turn", 40, 1, 1),
    Workload("100-token turn", 100, 1, 1),
    Workload("prefill", 2048, 1, 6),
)
CONTEXT = 30000


class Rig:
    """Whole passes are timed, and not single kernels: on a Mac, a fusion can lose to two launches
    that overlap their neighbours."""

    def __init__(
        self,
        sample: Sample,
        workloads: tuple[Workload, ...],
        clock: Callable[[], float],
    ) -> None:
        self.workloads, self.clock = workloads, clock
        self._model, backend = sample.model, sample.model.backend
        assert backend.target is not None
        self._target, self._backends = backend.target, {backend.tuning: backend}
        longest = max(workload.tokens * workload.passes for workload in workloads)
        room = self._model.config.max_position_embeddings - longest
        self.context = max(min(CONTEXT, room), 1)
        self._models = {1: self._model} | {w.repeats: self._repeated(w) for w in workloads}
        self._caches = {n: filled_cache(model, self.context) for n, model in self._models.items()}
        self._tokens = Draw().integers(0, sample.vocabulary, 1, longest)
        self._calls: dict[tuple[Tuning, Workload], frozenset[Call]] = {}

    def calls(self, table: Tuning, workload: Workload) -> frozenset[Call]:
        """The ops of a pass, each with the settings of its launches. Nothing is computed."""
        if (table, workload) not in self._calls:
            self._calls[table, workload] = self._outline(self._model, table, workload)
        return self._calls[table, workload]

    def faults(self, table: Tuning, like: Tuning, ops: Iterable[Op]) -> Iterator[str | None]:
        """Check each of `ops` against its reference. The rest launch as they do under `like`."""
        ops, known = list(ops), self._backends[like].target
        assert known is not None
        verdicts = {op: verdict for op, verdict in known.verdicts.items() if op not in ops}
        target = replace(known, tuning=table, verdicts=verdicts, launched=set(), remembers=False)
        # New backends trace their steps anew. An older graph of the same step replays 2% slower.
        self._backends[table], self._backends[like] = Backend(target), Backend(known)
        for op in ops:
            fault = checks.fault_of(target, op)
            yield fault and f"{type(op).__name__} {fault}"

    def seconds(self, table: Tuning, workload: Workload) -> float:
        """For once through the layers, under the first table or one that `faults` has seen."""
        model, tokens = self._models[workload.repeats], self._tokens[:, : workload.tokens]
        model.backend, cache = self._backends[table], fork(self._caches[workload.repeats])
        mx.eval(tokens)
        start = self.clock()
        for _ in range(workload.passes):
            # The model looks at ids that are not lazy, which would wait for the pass before.
            tokens = model(mx.stop_gradient(tokens), cache).argmax(axis=-1)
            # Plain decoding builds a step while the one before runs. Other passes are waited for.
            (mx.async_eval if workload.tokens == 1 else mx.eval)(tokens)
        mx.eval(tokens)
        repeats = len(model.layers) / len(self._model.layers)
        return (self.clock() - start) / workload.passes / repeats

    def _outline(self, model: Model, table: Tuning, workload: Workload) -> frozenset[Call]:
        dry = DryRun(replace(self._target, tuning=table))
        outline_pass(model, dry, Size(1, workload.tokens, self.context))
        return frozenset(dry.calls)

    def _repeated(self, workload: Workload) -> Model:
        """The sample with its layers repeated, unless they would then launch something else.

        V4.1's would, since its lower layers would find the candidates that an upper one left.
        """
        model, table = self._model, self._target.tuning
        if workload.repeats == 1:
            return model
        longer = copy.copy(model)
        longer.layers, longer.runner = model.layers * workload.repeats, copy.deepcopy(model.runner)
        alike = self._outline(longer, table, workload) == self._outline(model, table, workload)
        return longer if alike else model
