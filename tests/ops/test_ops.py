"""Every kernel against its reference."""

from dataclasses import replace

import mlx.core as mx
import numpy as np
import op_cases
import pytest

from dsv4_mlx.backend import Size
from dsv4_mlx.backend.op import CHECK_SIZE
from dsv4_mlx.backend.tuning import TABLES
from dsv4_mlx.formats.rows import PlainRows
from dsv4_mlx.ops.attend import Attend
from dsv4_mlx.ops.cursor import make_cursor
from dsv4_mlx.ops.hyper_mix import HyperMix
from dsv4_mlx.ops.index_scores import IndexScores
from dsv4_mlx.ops.route import Route
from dsv4_mlx.ops.top_k import SEGMENT, TopK

F32 = mx.float32


@pytest.mark.parametrize("op", op_cases.ALL, ids=op_cases.label)
def test_kernel_matches_reference(op, target):
    assert op.check(target) <= op_cases.ALL[op]


@pytest.mark.parametrize("size", [(1, 1, 0), (1, 1, 127), (3, 2, 3), (1, 161, 7)], ids=str)
@pytest.mark.parametrize(
    "op", op_cases.cache_ops(F32) | op_cases.shared_cache_ops(F32), ids=op_cases.label
)
def test_edges_of_the_window_and_of_the_groups(op, size, target):
    assert op.check(target, Size(*size)) <= op_cases.ALL[op]


@pytest.mark.parametrize("k", [512, 1024])
@pytest.mark.parametrize("count", [128, SEGMENT, SEGMENT + 128, 17 * SEGMENT])
def test_top_k_is_exact_and_prefers_early_rows(k, count, target):
    rng = np.random.default_rng(count)
    scores = np.full((1, 6, count), -np.inf, np.float32)
    for row, visible in enumerate([0, k - 1, k, k + 1, count, count]):
        scores[0, row, :visible] = rng.integers(-9, 9, count)[:visible] * (row != 4) * -0.5
    want = np.full((1, 6, k), -1)
    for row, line in enumerate(scores[0]):
        best = np.argsort(-line, kind="stable")[: min(k, np.isfinite(line).sum())]
        want[0, row, : len(best)] = np.sort(best)
    op = TopK(k)
    assert np.array_equal(op.reference(mx.array(scores)), want)
    assert np.array_equal(op.kernel(target, mx.array(scores)), want)


@pytest.mark.parametrize(
    ("op", "size"),
    [
        (HyperMix(F32, F32, 4, 128, 0, 1e-6, 1e-6), Size(1, 1, 0)),
        (Attend(PlainRows(128, F32), 8, 128, 4, 5, 1e-6, split=True), Size(1, 1, 90)),
        (IndexScores(PlainRows(128, F32), 8, 1, block=32), Size(1, 1, 90)),
        (Route(7, 2, False, 1.5, few=True), Size(1, 1, 0)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_inputs_of_under_8_elements_are_padded_without_changing_the_result(op, size, target):
    assert op.check(target, size) <= op_cases.ROUNDING[F32]


@pytest.mark.parametrize("op", op_cases.TUNED, ids=op_cases.label)
def test_kernels_that_the_table_shapes_are_right_with_the_other_table(op, target):
    (other,) = (table for table in TABLES.values() if table != target.tuning)
    assert op.check(replace(target, tuning=other)) <= op_cases.TUNED[op]


def test_attention_never_reads_a_row_that_it_cannot_see(target):
    op = Attend(PlainRows(128, F32), 8, 128, 128, 0, 1e-6, split=True)
    q, cos_sin, sinks, view, _ = op.example(Size(1, 3, 400))
    for offset in (0, 5, 300):
        cursor = make_cursor([offset], [3])
        slots = mx.arange(144)[:, None]
        unseen = (offset - 1 - slots) % 144 >= min(offset, 127)
        later = mx.arange(view.compressed.shape[1])[:, None] >= (offset + 3) // 128
        poisoned = view._replace(
            ring=mx.where(unseen, mx.nan, view.ring),
            compressed=mx.where(later, mx.nan, view.compressed),
        )
        got = op.kernel(target, q, cos_sin, sinks, poisoned, cursor)
        assert op.error(got, op.reference(q, cos_sin, sinks, view, cursor)) < 1e-5


def test_keys_of_unfinished_groups_do_not_reach_the_scores(target):
    op = IndexScores(PlainRows(128, F32), 8, 4)
    q, weights, keys, cursor, count = op.example(Size(1, 5, 41))
    poisoned = mx.where(mx.arange(keys.shape[1])[:, None] >= 11, mx.nan, keys)
    got = op.kernel(target, q, weights, poisoned, cursor, count)
    assert op.error(got, op.reference(q, weights, keys, cursor, count)) < 1e-5


def test_long_attention_is_cut_into_bounded_dispatches(target, monkeypatch):
    op = Attend(PlainRows(128, F32), 8, 128, 4, 24, 1e-6, split=False)
    table = replace(target.tuning, attention_products=4 * 2 * 8 * (128 + 24))
    target = replace(target, tuning=table)
    launches, launch = [], target.launch
    monkeypatch.setattr(target, "launch", lambda *a, **k: launches.append(a) or launch(*a, **k))
    assert op.check(target, CHECK_SIZE) < 1e-5
    assert [inputs["q"].shape[1] for _, inputs, _ in launches] == [4, 4, 3]
