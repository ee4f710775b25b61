"""Tries each choice against the best table so far, until none wins or time is up."""

from __future__ import annotations

import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np

from ..backend.dry_run import Call
from ..backend.tuning import Tuning
from ..progress import bar
from .rig import Rig, Workload

_FEWEST_ROUNDS = 6
_SHORTEST_RACE = 0.25
"""In seconds. Where rounds are quick, a few that agree by chance must not decide."""
_LONGEST_RACE = 20
"""Seconds, after which a choice that has had its fewest rounds and not won is given up."""
_USUAL_ROUNDS, _USUAL_RACE = 30, 1.0
"""After so many rounds and seconds, only a choice that looks faster goes on."""
_ROUNDS_TO_LOSE = 3
_ERRORS_TO_WIN, _ERRORS_TO_WIN_EARLY = 4, 5
"""In standard errors. They are high because every candidate, workload and round is another chance
for noise to pass, the more so before the usual rounds have shown how large the noise is."""
_ERRORS_TO_LOSE = 2.5
_LEAST_GAIN = 0.01
_FINAL_ROUNDS = 3

Outcome = Literal["kept", "no gain", "failed"]
Samples = dict[Workload, list[float]]
"""Each round's gain."""


class OutOfTime(Exception):
    pass


class Trial(NamedTuple):
    changes: Mapping[str, tuple[Any, Any]]
    """Each field's value before, and the one tried."""
    outcome: Outcome
    gains: Mapping[Workload, float] = {}
    """The log of how many times faster it was, on the workloads whose launches it changes."""
    fault: str = ""
    promise: float = 0
    """Its gain over all those workloads, less one standard error."""


class Search:
    def __init__(self, rig: Rig, table: Tuning, deadline: float) -> None:
        self.first = self.best = table
        self.finished = False
        """Whether every candidate has been tried against `best`."""
        self._rig, self._deadline = rig, deadline
        self._compared: set[frozenset[tuple[Workload, Call]]] = set()

    def prepare(self) -> None:
        """Compile the first table's kernels, and set time aside for `compare`. May run out."""
        rig = self._rig
        with bar("Preparing kernels", len(rig.workloads), " workloads") as progress:
            for workload in rig.workloads:
                self._seconds(self.first, workload)
                cost = self._seconds(self.first, workload) * workload.passes * workload.repeats
                self._deadline -= 2 * (_FINAL_ROUNDS + 1) * cost
                progress.update()

    def trials(
        self,
        candidates: Mapping[str, Sequence[Any]],
        combinations: Sequence[Mapping[str, Any]] = (),
    ) -> Iterator[Trial]:
        """Each trial as it ends. A change can make another pay, so any change earns a new sweep."""
        choices = [*combinations, *({f: v} for f, values in candidates.items() for v in values)]
        try:
            while not self.finished:
                began_with, tried = self.best, []
                with bar("Tuning", len(choices), " choices") as progress:
                    for choice in choices:
                        if trial := self._try(choice):
                            yield trial
                            tried.append(trial)
                        progress.update()
                yield from filter(None, map(self._try, _small_gains(tried)))
                self.finished = self.best is began_with
        except OutOfTime:
            return

    def compare(self) -> dict[Workload, tuple[float, float]]:
        """Seconds a pass under the first table and under the best, timed in turns."""
        found, tables = {}, dict.fromkeys([self.first, self.best])
        for workload in self._rig.workloads:
            # The first round may have to trace a step again.
            _, *rounds = (
                [self._rig.seconds(table, workload.in_proportion()) for table in tables]
                for _ in range(_FINAL_ROUNDS + 1)
            )
            medians = [statistics.median(times) for times in zip(*rounds, strict=True)]
            found[workload] = medians[0], medians[-1]
        return found

    def _try(self, changes: Mapping[str, Any]) -> Trial | None:
        """None if it would launch the same as the best table, or this was compared before."""
        rig, table, before = self._rig, replace(self.best, **changes), self.best
        self._watch_the_time()
        calls = {w: (rig.calls(before, w), rig.calls(table, w)) for w in rig.workloads}
        difference = frozenset((w, call) for w, (a, b) in calls.items() for call in a ^ b)
        if not difference or difference in self._compared:
            return None
        self._compared.add(difference)
        pairs = {field: (getattr(before, field), value) for field, value in changes.items()}
        trial = Trial({f: (old, new) for f, (old, new) in pairs.items() if old != new}, "failed")
        try:
            for fault in rig.faults(
                table, before, {c.op for a, b in calls.values() for c in b - a}
            ):
                if fault:
                    return trial._replace(fault=fault)
                self._watch_the_time()
            wins, samples = self._race(table, [w for w, (a, b) in calls.items() if a != b])
        except RuntimeError as error:
            # Such as a launch that takes more memory or time than this GPU allows.
            return trial._replace(fault=str(error))
        if wins:
            self.best = table
        gains = {workload: _bound(each) for workload, each in samples.items()}
        outcome: Outcome = "kept" if wins else "no gain"
        return trial._replace(outcome=outcome, gains=gains, promise=_bound(_overall(samples), -1))

    def _race(self, table: Tuning, workloads: list[Workload]) -> tuple[bool, Samples]:
        """It wins by being faster beyond noise on some workload, and faster over all of them."""
        samples: Samples = {workload: [] for workload in workloads}
        for workload in workloads:
            # Untimed, since the first run compiles kernels and traces steps.
            self._seconds(table, workload)
            self._seconds(self.best, workload)
        wins, began = None, self._rig.clock()
        for count in itertools.count(1):
            for workload, gains in samples.items():
                # Each goes first in turn, so that a GPU that is heating up favours neither.
                order = (self.best, table) if count % 2 else (table, self.best)
                times = {each: self._seconds(each, workload) for each in order}
                gains.append(math.log(times[self.best] / times[table]))
            if (spent := self._rig.clock() - began) < _SHORTEST_RACE or count < _ROUNDS_TO_LOSE:
                continue
            if (wins := _verdict(samples)) is not None:
                break
            if count >= _FEWEST_ROUNDS and spent > _LONGEST_RACE:
                break
            if count >= _USUAL_ROUNDS and spent > _USUAL_RACE and not _is_promising(samples):
                break
        return bool(wins), samples

    def _seconds(self, table: Tuning, workload: Workload) -> float:
        self._watch_the_time()
        return self._rig.seconds(table, workload)

    def _watch_the_time(self) -> None:
        if self._rig.clock() >= self._deadline:
            raise OutOfTime


def _small_gains(trials: Sequence[Trial]) -> list[dict[str, Any]]:
    """Sets of the choices that were ahead, but not beyond the noise, with each field's best value.

    A fusion spares one launch in fifteen, so several may be needed for a gain that shows. A set's
    choices all help one workload most, so that a gain in prefill cannot carry a loss in decode.
    """
    sets: dict[Workload, dict[str, Any]] = defaultdict(dict)
    for trial in sorted(trials, key=lambda trial: trial.promise):
        if trial.outcome == "no gain" and trial.promise > 0:
            helped = max(trial.gains, key=lambda workload: trial.gains[workload] * workload.weight)
            sets[helped] |= {field: new for field, (_, new) in trial.changes.items()}
    return [changes for changes in sets.values() if len(changes) > 1]


def _overall(samples: Samples) -> list[float]:
    """Each round's gain over all the workloads."""
    weights = [workload.weight for workload in samples]
    return list(np.average(list(samples.values()), axis=0, weights=weights))


def _is_promising(samples: Samples) -> bool:
    leads = any(_bound(gains, -1) > _LEAST_GAIN for gains in samples.values())
    return leads and _bound(_overall(samples)) > 0


def _verdict(samples: Samples) -> bool | None:
    """Whether these gains are a win; None while more rounds could tell."""
    overall = _overall(samples)
    if _bound(overall, _ERRORS_TO_LOSE) < 0 or all(
        _bound(gains, _ERRORS_TO_LOSE) < _LEAST_GAIN for gains in samples.values()
    ):
        return False
    errors = _ERRORS_TO_WIN if len(overall) >= _USUAL_ROUNDS else _ERRORS_TO_WIN_EARLY
    clear = any(
        _bound(gains, -errors) > 0 and _bound(gains) >= _LEAST_GAIN for gains in samples.values()
    )
    if clear and len(overall) >= _FEWEST_ROUNDS and _bound(overall, -1) > 0:
        return True
    return None


def _bound(gains: list[float], errors: float = 0) -> float:
    """The trimmed mean, plus so many of its standard errors, as in Yuen's test.

    The extreme rounds are trimmed because stalls of the host would otherwise hide any gain.
    """
    ordered, cut = np.sort(gains), len(gains) // (_FEWEST_ROUNDS if len(gains) < 20 else 4)
    middle = ordered[cut : len(gains) - cut]
    spread = np.clip(ordered, middle[0], middle[-1]).var() * len(gains)
    return float(middle.mean() + errors * math.sqrt(spread / len(middle) / (len(middle) - 1)))
