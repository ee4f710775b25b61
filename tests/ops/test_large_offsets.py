"""Kernels on arrays of over 2^31 bytes, reading at their far end. They need a large GPU."""

import mlx.core as mx
import pytest
from op_cases import BF16, EPS, FP4, FP8, IQ2, Q2, Q8

from dsv4_mlx.backend import Size, targets
from dsv4_mlx.checkpoint.memory import capacity
from dsv4_mlx.formats.matrix import Matrix
from dsv4_mlx.formats.rows import Fp4Keys, Fp8Rows
from dsv4_mlx.ops.attend import Attend
from dsv4_mlx.ops.by_expert import ByExpert
from dsv4_mlx.ops.cursor import make_cursor
from dsv4_mlx.ops.few_experts import FewExperts
from dsv4_mlx.ops.hyper_mix import HyperMix, Streams
from dsv4_mlx.ops.index_scores import IndexScores
from dsv4_mlx.ops.matmul import MatMul, tile_size

pytestmark = pytest.mark.skipif(
    targets.available() is None or capacity().nbytes < 24e9, reason="it needs a GPU with 24 GB"
)


def count_past(array):
    """How many of its entries along the first axis take more than 2^31 bytes."""
    return 2**31 // (array.nbytes // len(array)) + 1


def after(count, array):
    """`array` after `count` entries of zeros."""
    # As words, since MLX counts the elements of some ops in 32 bits.
    words = array.reshape(len(array), -1).view(mx.uint32)
    joined = mx.concatenate([mx.zeros((count, words.shape[1]), mx.uint32), words])
    return joined.view(array.dtype).reshape(count + len(array), *array.shape[1:])


def stack_after(count, matrix):
    return Matrix(matrix.format, tuple(after(count, plane) for plane in matrix.planes))


@pytest.mark.parametrize(
    "formats", [((IQ2, Q8), (Q2, Q8)), ((FP4, FP8), (FP4, FP8))], ids=["q2", "fp4"]
)
def test_the_last_experts_in_decode(formats, target):
    op = FewExperts(*formats, BF16, 4096, 2048, 6, 10.0, tokens=1)
    x, chosen, weights, routed, shared = args = op.example(Size(1, 1, 0))
    count = count_past(routed[0].planes[0])
    far = [stack_after(count, matrix) for matrix in routed]
    got = op.kernel(target, x, chosen + count, weights, far, shared)
    assert op.error(got, op.reference(*args)) <= op.tolerance


@pytest.mark.parametrize("format", [IQ2, FP4], ids=["q2", "fp4"])
def test_the_last_experts_in_prefill(format, target):
    op = MatMul(format, BF16, BF16, 4096, True, tile_size(target, BF16))
    x, stack, pairs = args = op.example(Size(1, 509, 0, rows=2048))
    count = count_past(stack.planes[0])
    far = ByExpert(op.tile).kernel(target, pairs.ids + count, count + len(stack.planes[0]))
    got = op.kernel(target, x, stack_after(count, stack), far)
    assert op.error(got, op.reference(*args)) <= op.tolerance


@pytest.mark.parametrize("tokens", [1, 37])
def test_the_last_compressed_rows(tokens, target):
    op = Attend(Fp8Rows(512, BF16), 64, 128, 4, 512, EPS, split=tokens == 1)
    q, cos_sin, sinks, view, cursor = args = op.example(Size(1, tokens, 8191))
    count = count_past(view.compressed[0])
    far = view._replace(
        compressed=after(count, view.compressed[0])[None],
        indices=mx.where(view.indices < 0, -1, view.indices + count),
    )
    got = op.kernel(target, q, cos_sin, sinks, far, cursor)
    assert op.error(got, op.reference(*args)) <= op.tolerance


def test_the_last_sequence_s_keys(target):
    op = IndexScores(Fp4Keys(128, BF16), 64, 4)
    q, weights, keys, _, rows = args = op.example(Size(1, 3, 1 << 20))
    count = count_past(keys)
    cursor = make_cursor([1 << 20] * (count + 1), [3] * (count + 1))
    got = op.kernel(target, *(after(count, x) for x in (q, weights, keys)), cursor, rows)
    assert op.error(got[count:], op.reference(*args)) <= op.tolerance


def test_the_last_sequence_s_streams(target):
    op = HyperMix(BF16, mx.float16, 4, 4096, 20, EPS, EPS)
    streams, *weights = op.example(Size(1, 37, 0))
    count = count_past(streams.values)
    got = op.kernel(target, Streams(*(after(count, x) for x in streams)), *weights)
    assert op.error([x[count:] for x in got], op.reference(streams, *weights)) <= op.tolerance
