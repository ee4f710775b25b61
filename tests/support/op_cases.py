"""Variants of every op, chosen for the edges of their tiles and groups, each with its limit."""

import mlx.core as mx

from dsv4_mlx.formats.blocks import BLOCK_FORMATS, UNMOVED
from dsv4_mlx.formats.matrix import Affine, Dense, Microscaled, Nvfp4
from dsv4_mlx.formats.rows import BareFp4Keys, Fp4Keys, Fp4Rows, Fp8Rows, PlainRows, WholeFp8Rows
from dsv4_mlx.ops.attend import Attend
from dsv4_mlx.ops.by_expert import ByExpert
from dsv4_mlx.ops.compress import Compress
from dsv4_mlx.ops.engram import EngramGate
from dsv4_mlx.ops.few_experts import FewExperts
from dsv4_mlx.ops.fused_attention import FusedAttention
from dsv4_mlx.ops.hyper_mix import HyperMix
from dsv4_mlx.ops.hyper_router import HyperMixAndRouter
from dsv4_mlx.ops.index_queries import IndexQueries
from dsv4_mlx.ops.index_scores import IndexScores, QueriesAndScores
from dsv4_mlx.ops.matmul import Dequantize, MatMul
from dsv4_mlx.ops.matvec import MatVec
from dsv4_mlx.ops.mlx_matmul import MlxMatMul
from dsv4_mlx.ops.pack import PackRows
from dsv4_mlx.ops.pool import Pool
from dsv4_mlx.ops.route import Route
from dsv4_mlx.ops.routed_experts import RoutedExperts
from dsv4_mlx.ops.top_k import TopK
from dsv4_mlx.ops.window import WindowRows

F32, BF16, F16, EPS = mx.float32, mx.bfloat16, mx.float16, 1e-6
Q8, Q2, IQ2 = (BLOCK_FORMATS[name] for name in ("Q8_0", "Q2_K", "IQ2_XXS"))
FP4, FP8 = Microscaled(4), Microscaled(8)
FORMATS = [
    *BLOCK_FORMATS.values(),
    *(Nvfp4(), Nvfp4(scaled=True)),
    *(Dense(dtype) for dtype in (F32, BF16, F16)),
    *(FP4, FP8, Affine(2, 32, F16), Affine(3, 64, BF16), Affine(8, 128, F32)),
    *(Affine(4, 64, BF16), Affine(5, 32, BF16), Affine(6, 64, F16)),
]


# The largest relative error of each case. They are tighter than the first-use check's, which must
# allow for TF32 in the references.
EXACT = 0.0
ROUNDING = {F32: 1e-5, BF16: 5e-3}
"""By the type of the activations."""
# A value between two codes may be quantised to either.
FP8_TIES, FP4_TIES = 5e-3, 2.5e-2


def cache_ops(dtype):
    rows, keys, limit = Fp8Rows(512, dtype), Fp4Keys(128, dtype), ROUNDING[dtype]
    return {
        WindowRows(rows, 144, EPS): FP8_TIES,
        WindowRows(rows, 144, EPS, ((24, 2, 1024), (23, 2, 256))): FP8_TIES,
        Compress(rows, 4, True, EPS): FP8_TIES,
        Compress(rows, 4, True, EPS, closes=False): EXACT,
        Compress(rows, 128, False, EPS): FP8_TIES,
        Compress(keys, 4, True, EPS): FP4_TIES,
        IndexQueries(keys, 32): 5e-3,
        IndexScores(keys, 32, 4): limit,
        Attend(rows, 8, 128, 0, 0, EPS, split=False): limit,
        Attend(rows, 8, 128, 128, 0, EPS, split=True): limit,
        Attend(rows, 8, 128, 4, 24, EPS, split=True): limit,
        Attend(rows, 32, 128, 4, 70, EPS, split=False): limit,
        HyperMix(dtype, F32, 4, 256, 20, EPS, EPS): limit,
        HyperMix(dtype, F16, 4, 2176, 0, EPS, EPS): limit,
    }


def shared_cache_ops(dtype):
    window, rows, keys = WholeFp8Rows(512, dtype), Fp4Rows(512, dtype), BareFp4Keys(128, dtype)
    limit = ROUNDING[dtype]
    return {
        WindowRows(window, 144, 1e-20): FP8_TIES,
        Pool(rows, 2, False, 1e-20): limit,
        PackRows(rows, 1e-20): FP4_TIES,
        PackRows(keys, 1e-20): FP4_TIES,
        IndexQueries(keys, 32): 5e-3,
        IndexScores(keys, 32, 1, block=8): limit,
        Attend(window, 8, 128, 2, 40, None, split=True, pooled=rows): limit,
        Attend(window, 32, 128, 1, 70, None, split=False, pooled=rows, ringless=True): limit,
        HyperMix(dtype, F32, 4, 256, 20, EPS, 1e-20, lagged=True): limit,
    }


CACHE_OPS = {
    **shared_cache_ops(F32),
    **shared_cache_ops(BF16),
    WindowRows(WholeFp8Rows(192, BF16), 48, EPS): FP8_TIES,
    IndexScores(PlainRows(128, F32), 8, 2, block=3): ROUNDING[F32],
    HyperMix(F32, F32, 4, 128, 20, EPS, EPS, whole=True): ROUNDING[F32],
    HyperMix(BF16, F16, 4, 4224, 20, EPS, 1e-20, lagged=True, whole=True): ROUNDING[BF16],
    HyperMix(F32, F16, 4, 384, 0, EPS, EPS, whole=True): ROUNDING[F32],
    EngramGate(F32, 4, 2176, 1e-20): ROUNDING[F32],
    EngramGate(BF16, 3, 256, 1e-20): ROUNDING[BF16],
    **cache_ops(F32),
    **cache_ops(BF16),
    WindowRows(PlainRows(192, BF16), 48, EPS): ROUNDING[BF16],
    Compress(Fp8Rows(128, BF16), 128, False, EPS): FP8_TIES,
    Attend(PlainRows(192, F32), 3, 20, 4, 5, EPS, split=True): ROUNDING[F32],
    IndexQueries(PlainRows(128, F32), 5): ROUNDING[F32],
    IndexScores(PlainRows(128, F32), 5, 4): ROUNDING[F32],
}
TUNED = {
    Attend(Fp8Rows(512, BF16), 32, 128, 4, 70, EPS, split=False): ROUNDING[BF16],
    Attend(WholeFp8Rows(512, F32), 8, 128, 2, 40, None, True, Fp4Rows(512, F32)): ROUNDING[F32],
    IndexScores(BareFp4Keys(128, F32), 32, 1, block=8): ROUNDING[F32],
    HyperMix(F32, F16, 4, 4224, 20, EPS, EPS): ROUNDING[F32],
}
"""Their kernels differ between the tuning tables."""
CHOICE_OPS = {
    **{TopK(k): EXACT for k in (5, 512, 1024)},
    **{ByExpert(size): EXACT for size in (16, 64)},
    Route(256, 6, True, 1.5, few=True): ROUNDING[F32],
    Route(256, 6, False, 1.5, few=False): ROUNDING[F32],
    Route(384, 6, False, 2.5, few=False): ROUNDING[F32],
    Route(20, 6, True, 1.5, few=False): ROUNDING[F32],
    Route(384, 6, False, 1.5, few=False, varied=True): ROUNDING[F32],
}
A2, A4, XS = Affine(2, 64, BF16), Affine(4, 32, BF16), BLOCK_FORMATS["IQ2_XS"]
MATRIX_OPS = [
    *(Dequantize(format, F32, 512) for format in FORMATS[len(BLOCK_FORMATS) :]),
    MatVec(tuple(FORMATS[2:8]), (F32,) * 6, F32, 768, 1),
    MatVec((Q8, Q8, *[Dense(F16)] * 5), (BF16,) * 2 + (F32,) * 5, BF16, 4096, 1),
    MatVec(tuple(FORMATS[-7:]), (F32,) * 7, F32, 1152, 2, norm_eps=EPS, block=4),
    MatVec((A4,) * 7, (F32,) * 7, BF16, 256, 1, norm_eps=EPS),
    MatVec((FP4, Q2), (F32, F32), F32, 2304, 1, block=2),
    MatVec((FP8, Dense(BF16), A2), (BF16, F32, F32), BF16, 384, 8, norm_eps=EPS, block=32),
    MatVec((FP8,), (F32,), F32, 128, 8, groups=3),
    MatVec((A2, Dense(BF16), Q8, FP8), (F32,) * 4, BF16, 128, 1, adjacent=True),
    MatVec((A4,), (F32,), F32, 128, 8, groups=3, adjacent=True),
    MatMul(IQ2, BF16, BF16, 512, stacked=True, tile=32),
    MatMul(Q2, F32, F32, 256, stacked=True, tile=16),
    MatMul(FP4, BF16, BF16, 128, stacked=True, tile=32),
    MatMul(Dense(BF16), F32, BF16, 384, stacked=False, tile=32),
    FewExperts((IQ2, Q8), (Q2, Q8), BF16, 512, 256, 6, 10.0, tokens=1),
    FewExperts((FP4, FP8), (FP4, FP8), F32, 256, 384, 6, 0.0, tokens=2, adjacent=True),
    FewExperts((FP4, FP8), (FP4, FP8), F32, 128, 128, 3, 10.0, tokens=8),
    FewExperts((UNMOVED[IQ2], Q8), (UNMOVED[Q2], Q8), BF16, 512, 256, 2, 10.0, tokens=1),
    FewExperts((IQ2, IQ2), (Q2, IQ2), F32, 1280, 256, 3, 10.0, tokens=8),
    FewExperts((IQ2, A4), (A2, A4), BF16, 256, 128, 2, 10.0, 8, w3=(XS, IQ2), short=True),
    FewExperts((A2, XS), (A4, FP8), F32, 256, 128, 3, 10.0, 1, w3=(IQ2, Q8)),
    MlxMatMul(Dense(BF16), BF16, 128),
    MlxMatMul(FP8, BF16, 4096),
    MlxMatMul(A4, BF16, 4096, "groups"),
    MlxMatMul(FP4, BF16, 4096, "sorted"),
    MlxMatMul(Dense(F32), F32, 128, "experts"),
]


def fused_attention(attend, waiting=None, wo_a=None, groups=2):
    rows = attend.rows
    columns = attend.heads * rows.width // groups
    return FusedAttention(
        attend,
        None if waiting is None else WindowRows(rows, attend.window + 16, EPS, waiting),
        wo_a and MatVec((wo_a,), (rows.dtype,), rows.dtype, columns, 1, groups),
    )


FUSED_OPS = {
    fused_attention(
        Attend(Fp8Rows(512, BF16), 16, 128, 4, 70, EPS, True), ((24, 2, 1024), (23, 2, 256)), Q8
    ): ROUNDING[BF16],
    fused_attention(Attend(PlainRows(192, F32), 8, 20, 0, 0, EPS, True), ()): ROUNDING[F32],
    fused_attention(
        Attend(WholeFp8Rows(128, F32), 8, 128, 1, 0, None, True, Fp4Rows(128, F32)), wo_a=IQ2
    ): ROUNDING[F32],
    QueriesAndScores(IndexScores(Fp4Keys(128, BF16), 24, 4)): ROUNDING[BF16],
    QueriesAndScores(IndexScores(PlainRows(128, F32), 8, 4)): ROUNDING[F32],
    RoutedExperts(
        Route(256, 6, False, 1.5, few=False),
        FewExperts((IQ2, Q8), (Q2, Q8), BF16, 256, 256, 6, 10.0, tokens=1),
    ): ROUNDING[BF16],
    RoutedExperts(
        Route(20, 2, True, 1.5, few=True),
        FewExperts((FP4, FP8), (FP4, FP8), F32, 256, 128, 2, 0.0, tokens=1),
    ): ROUNDING[F32],
    HyperMixAndRouter(HyperMix(BF16, F16, 4, 2176, 20, EPS, EPS), 20, F16): ROUNDING[BF16],
    HyperMixAndRouter(HyperMix(F32, F32, 4, 384, 20, EPS, EPS, True, True), 7, BF16): ROUNDING[F32],
}
ALL = CACHE_OPS | TUNED | CHOICE_OPS | FUSED_OPS
ALL |= {op: ROUNDING[op.dtype] for op in MATRIX_OPS}


def label(op):
    text = repr(op).replace("mlx.core.", "").replace(", eps=1e-06", "")
    return "".join(part.rpartition("=")[2] for part in text.replace("(", "( ").split(" "))
