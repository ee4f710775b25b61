"""The tuner's decisions, on a made-up GPU whose costs, noise and clock the tests set."""

import math
import random
from dataclasses import replace

import pytest

from dsv4_mlx.backend.dry_run import Call
from dsv4_mlx.backend.tuning import CANDIDATES, COMBINATIONS, CUDA, METAL, TABLES
from dsv4_mlx.tune.rig import Workload
from dsv4_mlx.tune.search import OutOfTime, Search

DECODE, PREFILL = Workload("decode", 1, 1, 4), Workload("prefill", 2048, 1, 3)


class MadeUpRig:
    """Each field is one op's launch. `cost(table, workload)` is a pass's seconds before noise."""

    workloads = (DECODE, PREFILL)

    def __init__(self, cost, noise=0.0, seed=0, wrong=(), unused=()):
        self.cost, self.noise, self.wrong, self.unused = cost, noise, wrong, unused
        self.now, self.timed, self.random = 0.0, set(), random.Random(seed)

    def clock(self):
        return self.now

    def calls(self, table, workload):
        used = (field for field in CANDIDATES if field not in self.unused)
        return frozenset(Call(field, (getattr(table, field),)) for field in used)

    def faults(self, table, like, ops):
        return ("disagrees" if (op, getattr(table, op)) in self.wrong else None for op in ops)

    def seconds(self, table, workload):
        self.timed.add(table)
        # The GPU also heats up, and slows down twofold over some minutes.
        drift = 2 - math.exp(-self.now / 300)
        seconds = self.cost(table, workload) * drift * self.random.lognormvariate(0, self.noise)
        self.now += seconds
        return seconds


def tuned(rig, candidates=CANDIDATES, deadline=math.inf, combinations=()):
    search = Search(rig, METAL, deadline)
    search.prepare()
    return search, list(search.trials(candidates, combinations))


def like_cuda(table, workload):
    return 0.1 * 1.1 ** sum(getattr(table, f) != getattr(CUDA, f) for f in CANDIDATES)


def test_the_candidates_hold_both_tables():
    assert all(getattr(t, f) in values for t in TABLES.values() for f, values in CANDIDATES.items())


def test_from_metal_s_table_it_finds_the_fastest_through_noise():
    search, _ = tuned(MadeUpRig(like_cuda, noise=0.02))
    assert search.finished and like_cuda(search.best, DECODE) == like_cuda(CUDA, DECODE)
    before, after = search.compare()[DECODE]
    assert before / after == pytest.approx(like_cuda(METAL, DECODE) / 0.1, rel=0.1)


def test_a_stall_of_the_host_does_not_hide_a_gain():
    stalls = iter([1] * 6 + [3])

    def cost(table, workload):
        return 0.095 * next(stalls, 1) if table.index_tiles == 2 else 0.1

    assert tuned(MadeUpRig(cost, noise=0.005), {"index_tiles": (2,)})[0].best.index_tiles == 2


@pytest.mark.parametrize("noise", [0, 0.02, 0.3])
def test_noise_and_drift_seldom_pass_for_a_gain(noise):
    runs = [tuned(MadeUpRig(lambda *_: 0.1, noise, seed))[1] for seed in range(4)]
    outcomes = [trial.outcome for trials in runs for trial in trials]
    assert len(outcomes) > 120 and outcomes.count("kept") <= 0.03 * len(outcomes) * bool(noise)


@pytest.mark.parametrize(
    ("decode", "prefill", "kept"), [(0.995, 0.995, False), (1.2, 0.9, False), (1.01, 0.8, True)]
)
def test_a_gain_must_be_worth_having_and_outweigh_any_loss(decode, prefill, kept):
    def cost(table, workload):
        return 0.1 * ({DECODE: decode, PREFILL: prefill}[workload] if table.index_tiles == 2 else 1)

    assert (tuned(MadeUpRig(cost), {"index_tiles": (1, 2)})[0].best != METAL) == kept


def test_a_choice_that_pays_only_after_a_later_one_is_found():
    class Joined(MadeUpRig):
        def calls(self, table, workload):
            return frozenset([Call("matmul_tokens", (table.matmul_prefetch, table.matmul_tokens))])

    costs = {(False, 32): 1.0, (True, 32): 1.1, (False, 64): 0.9, (True, 64): 0.7}
    rig = Joined(lambda table, _: costs[table.matmul_prefetch, table.matmul_tokens])
    search, trials = tuned(rig, {"matmul_prefetch": (False, True), "matmul_tokens": (32, 64)})
    assert search.best == replace(METAL, matmul_prefetch=True, matmul_tokens=64)
    assert [trial.outcome for trial in trials] == ["no gain", "kept", "kept", "no gain"]


def test_gains_that_are_too_small_alone_are_kept_together():
    small = {"fused_window": True, "fused_merge": True, "fused_hyper_tokens": 8}

    def cost(table, _):
        gains = sum(getattr(table, field) == value for field, value in small.items())
        return 0.1 * 0.992**gains * (1.008 if table.index_tiles == 2 else 1)

    search, trials = tuned(MadeUpRig(cost))
    assert search.best == replace(METAL, **small)
    assert [set(trial.changes) for trial in trials if trial.outcome == "kept"] == [set(small)]


def test_gains_in_prefill_do_not_carry_a_loss_in_decode_that_noise_had_put_ahead():
    def cost(table, workload):
        if workload == PREFILL:
            return 0.1 * 0.991 ** ((table.index_tiles == 2) + table.attention_prefetch)
        if table.fused_route:
            return 0.1
        return 0.0995 if table == replace(METAL, fused_route=False) else 0.101

    choices = {"fused_route": (False,), "index_tiles": (2,), "attention_prefetch": (True,)}
    best = tuned(MadeUpRig(cost), choices)[0].best
    assert best == replace(METAL, index_tiles=2, attention_prefetch=True)


def test_choices_that_lose_alone_are_found_together_and_a_loser_among_them_is_undone():
    def cost(table, _):
        merging = (0.9 if table.tiled_from == 1 else 1.05) if table.fused_merge else 1
        return 0.1 * merging * (1.03 if table.fused_window else 1)

    assert tuned(MadeUpRig(cost))[0].best == METAL
    best = tuned(MadeUpRig(cost), combinations=COMBINATIONS)[0].best
    assert (best.fused_merge, best.tiled_from, best.fused_window) == (True, 1, False)
    assert all(value in CANDIDATES[f] for each in COMBINATIONS for f, value in each.items())


def test_what_is_wrong_or_changes_no_launch_is_never_timed():
    rig = MadeUpRig(like_cuda, wrong=[("index_tiles", 2)], unused=["mlx_matmuls"])
    _, trials = tuned(rig)
    assert all(table.index_tiles == 1 and table.mlx_matmuls for table in rig.timed)
    assert [(t.changes, t.fault) for t in trials if t.outcome == "failed"] == [
        ({"index_tiles": (1, 2)}, "disagrees")
    ]


def test_a_launch_that_the_gpu_refuses_fails_only_that_choice():
    def cost(table, workload):
        if table.matmul_tokens == 64:
            raise RuntimeError("out of memory")
        return like_cuda(table, workload)

    search, trials = tuned(MadeUpRig(cost))
    assert search.best.matmul_tokens == 32 and search.best.index_tiles == 2
    assert [trial.fault for trial in trials if trial.fault] == ["out of memory"]


def test_it_ends_in_time_with_what_has_won():
    rig = MadeUpRig(like_cuda)
    search, _ = tuned(rig, deadline=40)
    search.compare()
    assert not search.finished and search.best.tiled_from == 1 and 30 < rig.now < 41
    with pytest.raises(OutOfTime):
        tuned(MadeUpRig(like_cuda), deadline=0.5)
