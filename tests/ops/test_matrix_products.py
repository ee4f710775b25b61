"""Which kernels a product with weights takes under each table, and what those launches bind."""

import io
import math
from dataclasses import replace

import mlx.core as mx
import op_cases
import pytest
from op_cases import A2, A4, BF16, EPS, F32, FORMATS, FP4, FP8, IQ2, Q2, Q8, ROUNDING, XS

from dsv4_mlx.backend import Backend, Size, Target
from dsv4_mlx.backend.op import CHECK_SIZE
from dsv4_mlx.backend.tuning import CUDA, METAL, TABLES
from dsv4_mlx.bench.launch_log import LaunchLog
from dsv4_mlx.bench.random import LAYOUTS, random_model
from dsv4_mlx.cache import sequence
from dsv4_mlx.formats.draw import Draw
from dsv4_mlx.formats.matrix import Dense, Matrix, random_matrix
from dsv4_mlx.ops import linear, stacks
from dsv4_mlx.ops.few_experts import FewExperts
from dsv4_mlx.ops.linear import Plan
from dsv4_mlx.ops.matmul import MatMul
from dsv4_mlx.ops.matvec import MatVec
from dsv4_mlx.ops.mlx_matmul import MlxMatMul
from dsv4_mlx.ops.products import exact_product
from dsv4_mlx.runner import graphs

each_table = pytest.mark.parametrize("tuning", TABLES.values(), ids=TABLES)
FUSED = [op for op in op_cases.MATRIX_OPS if isinstance(op, MatVec | FewExperts)]


def buffers(kernel):
    shapes = sum(f"{x.name}_shape" in kernel.body for x in kernel.inputs)
    return len(kernel.inputs) + shapes + len(kernel.outputs)


def noting(launches, tuning=METAL):
    """A target that notes each launch's name, inputs and threadgroups, and computes nothing."""

    def builder(name, **_):
        def call(inputs, output_shapes, output_dtypes, grid, threadgroup, **_):
            launches.append((name, inputs, math.prod(grid) // threadgroup[0]))
            return mx.depends(list(map(mx.zeros, output_shapes, output_dtypes)), inputs)

        return call

    return Target("metal", tuning, builder=builder)


class Unchecked(Backend):
    def run(self, op, *args):
        return op.kernel(self.target, *args)


@pytest.mark.parametrize(
    "op",
    [
        *(op for op in FUSED if isinstance(op, FewExperts) and op.width <= 512),
        MatVec((Q8, A4), (F32, F32), BF16, 384, 1, norm_eps=EPS, block=32),
        MatMul(Q2, BF16, BF16, 256, stacked=True, tile=64),
    ],
    ids=op_cases.label,
)
def test_the_other_device_s_table_gives_the_same_products(op, target):
    other = replace(target, tuning=CUDA if target.tuning == METAL else METAL)
    assert op.check(other) <= ROUNDING[op.dtype]


@pytest.mark.parametrize("op", [op for op in FUSED if op.tokens == 8][:3], ids=op_cases.label)
def test_one_variant_serves_any_number_of_tokens(op, target):
    for tokens in (3, 8):
        assert op.check(target, Size(1, tokens, 0)) <= ROUNDING[op.dtype]


@each_table
def test_tokens_that_share_an_expert_get_the_bits_that_they_would_alone(tuning, target):
    op = FewExperts((IQ2, Q8), (Q2, Q8), BF16, 256, 256, 2, 10.0, tokens=8)
    x, _, weights, *matrices = op.example(Size(1, 5, 0), experts=9)
    target = replace(target, tuning=tuning)

    def outputs(chosen):
        args = x, mx.array(chosen), weights, *matrices
        got = op.kernel(target, *args)
        assert op.error(got, op.reference(*args)) <= ROUNDING[BF16]
        return got

    # Token 1 is the second to choose expert 0, and the first of three to choose expert 2.
    together = outputs([[0, 1], [2, 0], [0, 2], [2, 3], [1, 0]])
    alone = outputs([[4, 1], [2, 0], [5, 6], [7, 3], [8, 4]])
    assert mx.array_equal(together[1], alone[1])


@pytest.mark.parametrize("ordered", [False, True])
def test_experts_by_slabs_for_mlx_s_matmul(ordered, target, monkeypatch):
    monkeypatch.setattr(linear, "_SLAB_VALUES", 1)
    if mx.default_device().type == mx.cpu:
        # There MLX's expert matmul takes only float32.
        gather = mx.gather_mm
        monkeypatch.setattr(
            mx, "gather_mm", lambda x, *a, **k: gather(x.astype(F32), *a, **k).astype(x.dtype)
        )
    backend = Backend(replace(target, tuning=replace(METAL, slab_pairs_from=40)), strict=True)
    stack, ids = random_matrix(IQ2, Draw(), 3, 136, 256), Draw().integers(0, 3, 40)
    x, ids = Draw().normal(40, 256, dtype=BF16), mx.sort(ids) if ordered else ids
    assert linear.plan_for_experts(backend, stack, 39, 256, BF16) is Plan.TILES
    assert linear.plan_for_experts(backend, stack, 40, 256, BF16) is Plan.DEQUANTIZE
    got = linear.project_experts(backend, x, stack, ids, ordered=ordered)
    want = exact_product(x, stack, ids)
    assert mx.linalg.norm(got - want) <= ROUNDING[BF16] * mx.linalg.norm(want)


@each_table
def test_a_few_tokens_take_the_fused_kernel_in_every_format(tuning):
    backend, counts = LaunchLog("metal", tuning), (1, 16, 17, 48, 49, 256)
    for format in FORMATS:
        matrix = random_matrix(format, Draw(), 8, 1024)
        plans = [linear.plan_for(backend, matrix, n, 1024, BF16, BF16) for n in counts]
        mlx = tuning.mlx_matmuls and format.native(BF16)
        next_up = Plan.TILES if tuning is METAL else Plan.DEQUANTIZE
        beyond = [Plan.MLX] * 4 if mlx else [Plan.MATVEC] * 2 + [next_up, Plan.DEQUANTIZE]
        assert plans == [Plan.MATVEC] * 2 + beyond


@pytest.mark.parametrize("count", [9, 16, 27])
def test_a_token_s_result_does_not_depend_on_its_bundle(count, target):
    op = MatVec((A4,), (F32,), F32, 128, 8, groups=2)
    _, matrices, _ = op.example(CHECK_SIZE)
    x = Draw().normal(count, 256)
    (whole,), (last,) = (op.kernel(target, part, matrices, None) for part in (x, x[-3:]))
    assert mx.array_equal(whole[-3:], last)
    assert op.error([whole], op.reference(x, matrices, None)) < ROUNDING[F32]

    op = FewExperts((A4, A4), (A4, A4), F32, 128, 128, 3, 10.0, tokens=8)
    *_, routed, shared = op.example(CHECK_SIZE)
    each = (x[:, :128], Draw().integers(0, 3, count, 3), Draw().normal(count, 3))
    whole, last = (op.kernel(target, *(a[n:] for a in each), routed, shared) for n in (0, -3))
    assert mx.array_equal(whole[-3:], last)
    assert op.error(whole, op.reference(*each, routed, shared)) < ROUNDING[F32]


@each_table
def test_a_one_row_head_with_ragged_columns_is_no_fallback(tuning):
    matrix = random_matrix(Dense(BF16), Draw(), 1, 320)
    assert linear.plan_for(LaunchLog("metal", tuning), matrix, 5, 320, F32, F32) is Plan.EXACT


def test_matrices_of_a_few_rows(kernels):
    draw = Draw()
    x = draw.normal(1, 128)
    # The last one's two scales would reach a Metal kernel in the constant address space.
    shapes = [(Dense(F32), 1), (FP8, 7), (A2, 1)]
    matrices = [random_matrix(format, draw, rows, 128) for format, rows in shapes]
    for got, matrix in zip(linear.project(kernels, x, matrices, [F32] * 3), matrices, strict=True):
        assert mx.allclose(got, exact_product(x, matrix), atol=1e-5)


@each_table
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_model_needs_at_most_three_token_buckets_and_31_buffers(layout, tuning):
    model = random_model("flash", layout, share_experts=True, dtype=BF16, lazy=True)
    model.layers = model.layers[2:4]
    backend, buckets = LaunchLog("metal", tuning), set()
    for tokens in (1, 2, 3, 5, 8, 16, 48):
        backend.read(model, 1, tokens, 0)
        assert max(buffers(kernel) for _, kernel in backend.launches) <= 31
        buckets |= {op.tokens for op, _ in backend.launches if isinstance(op, MatVec | FewExperts)}
    assert buckets == ({1, 2, 8} if tuning is METAL else {1, 8})


def test_mlx_s_matmuls_are_checked_before_use(target, monkeypatch):
    real = mx.quantized_matmul
    monkeypatch.setattr(mx, "quantized_matmul", lambda *a, **k: 1.1 * real(*a, **k))
    backend = Backend(replace(target, tuning=METAL, verdicts={}, remembers=False))
    x, matrix = Draw().normal(17, 128), random_matrix(FP8, Draw(1), 64, 128)
    with pytest.warns(match="MlxMatMul disagrees"):
        (got,) = linear.project(backend, x, [matrix], [F32])
    assert list(backend.fallbacks) == [MlxMatMul(FP8, F32, 128)]
    assert mx.allclose(got, exact_product(x, matrix))


@pytest.mark.parametrize("tokens", [1, 2, 5])
@pytest.mark.parametrize("formats", [[A4] * 7, [A4] * 15, [A4] * 6, [IQ2, XS, *[A2] * 5]], ids=len)
def test_no_matvec_binds_more_than_31_buffers(formats, tokens):
    backend = LaunchLog("metal", METAL)
    matrices = [random_matrix(format, Draw(), 16, 256) for format in formats]
    norm = (mx.ones(256), EPS)
    linear.project(backend, mx.zeros((tokens, 256)), matrices, [F32] * len(formats), norm)
    assert len(backend.launches) == math.ceil(len(formats) / 7)
    assert max(buffers(kernel) for _, kernel in backend.launches) <= 31


@pytest.mark.parametrize("formats", [(A2, A4), (IQ2, XS)], ids=["affine", "codebooks"])
def test_no_expert_launch_binds_more_than_31_buffers(formats):
    backend = LaunchLog("metal", METAL)
    op = FewExperts(formats, formats, BF16, 256, 256, 6, 0.0, 8, w3=formats[::-1])
    backend.run(op, *op.example(Size(1, 5, 0)))
    assert max(buffers(kernel) for _, kernel in backend.launches) <= 31


@pytest.mark.parametrize("used", [1, 2, 3, 6])
@each_table
def test_an_example_makes_the_same_expert_kernels_as_real_arguments(tuning, used):
    for tokens in range(1, 9):
        _, _, _, routed, shared = FewExperts(
            (FP4, FP8), (FP4, FP8), F32, 128, 128, used, 0.0, 1
        ).example(Size(1, 1, 0))
        x, chosen = mx.zeros((1, tokens, 128)), mx.zeros((1, tokens, used), mx.int32)
        op, backend = (
            FewExperts.serving(tuning, x, chosen.shape[-1], routed, shared, 0.0),
            LaunchLog("metal", tuning),
        )
        backend.run(op, x, chosen, chosen.astype(F32), routed, shared)
        backend.run(op, *op.example(Size(2, 11, 0)))
        assert backend.launches[:2] == backend.launches[2:]


@pytest.mark.parametrize("rows", [256, 384, 512, 1024, 1536, 4096])
def test_small_products_fill_80_cores(rows):
    launches, matrix = [], Matrix(Dense(BF16), (mx.zeros((rows, 4096), BF16),))
    linear.project(Unchecked(noting(launches)), mx.zeros((1, 4096), BF16), [matrix], [F32])
    assert launches[0][2] >= 80


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_expert_launch_at_flash_s_shapes_does_not_end_a_command_buffer(layout, monkeypatch):
    """MLX commits one at 40 million bound elements on the smaller Macs."""
    model = random_model("flash", layout, share_experts=True, dtype=BF16, lazy=True)
    model.layers, launches = model.layers[3:4], []
    model.backend = Unchecked(noting(launches))
    monkeypatch.setattr(mx, "eval", lambda *_: None)
    monkeypatch.setattr(mx, "async_eval", lambda *_: None)
    monkeypatch.setattr(graphs.mx, "compile", lambda stage: stage)
    cache = model.make_cache()
    sequence.skip_ahead(cache, 100)
    model(mx.array([[1]]), cache)
    bound = [sum(x.size for x in inputs) for name, inputs, _ in launches if "experts" in name]
    assert bound
    assert max(bound) < 20e6


def test_a_compiled_step_does_not_slice_its_stacks_again():
    op = FewExperts((A2, Q8), (Q2, Q8), F32, 256, 256, 2, 0.0, 1)
    x, *rest = op.example(Size(1, 1, 0))
    mx.eval(x, rest)
    target, graph = noting([]), io.StringIO()
    step = mx.compile(stacks.as_constants()(lambda x: op.kernel(target, x, *rest)))
    mx.export_to_dot(graph, step(x))
    assert "Depends" in graph.getvalue()
    assert not any(name in graph.getvalue() for name in ("Slice", "View", "Flatten"))


def test_the_first_expert_shares_its_stack_s_memory():
    stack = Draw().words(64, 128, 128)
    mx.eval(stack)
    before, first = mx.get_active_memory(), stacks.first_expert(stack)
    mx.eval(first)
    assert mx.get_active_memory() - before < first.nbytes


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_a_stack_that_is_a_strided_view_is_read_rightly(axis, target):
    op = FewExperts((FP4, FP8), (FP4, FP8), F32, 256, 384, 6, 0.0, tokens=2)
    x, chosen, weights, routed, shared = args = op.example(Size(1, 2, 0))
    every_other = (*[slice(None)] * axis, slice(None, None, 2))
    views = [
        Matrix(stack.format, tuple(mx.repeat(p, 2, axis)[every_other] for p in stack.planes))
        for stack in routed
    ]
    with stacks.as_constants():
        got = op.kernel(target, x, chosen, weights, views, shared)
    assert op.error(got, op.reference(*args)) <= ROUNDING[op.dtype]
