"""The kernels under candidates that neither built-in table has, alone or together."""

from dataclasses import replace

import op_cases
import pytest
from op_cases import BF16, EPS, F16, FP4, FP8, IQ2, Q2, Q8

from dsv4_mlx.backend.tuning import METAL
from dsv4_mlx.formats.rows import Fp8Rows
from dsv4_mlx.ops.attend import Attend
from dsv4_mlx.ops.few_experts import FewExperts
from dsv4_mlx.ops.hyper_mix import HyperMix
from dsv4_mlx.ops.matmul import MatMul
from dsv4_mlx.ops.matvec import MatVec

CASES = [
    (MatVec((Q8,), (BF16,), BF16, 2048, 2, block=8), {}),
    (FewExperts((IQ2, Q8), (Q2, Q8), BF16, 256, 256, 2, 10.0, 1), {"tiled_experts": True}),
    (FewExperts((FP4, FP8), (FP4, FP8), BF16, 128, 128, 2, 10.0, 1), {"tiled_from": 1}),
    (MatMul(IQ2, BF16, BF16, 256, True, 64), {"matmul_simds": 4, "matmul_prefetch": True}),
    (HyperMix(BF16, F16, 4, 256, 2, EPS, EPS), {"hyper_tokens": 4, "hyper_early_chunks": 0}),
    (Attend(Fp8Rows(128, BF16), 32, 128, 4, 9, EPS, True), {"split_attention_heads": 32}),
]


@pytest.mark.parametrize(("op", "choices"), CASES, ids=[op_cases.label(op) for op, _ in CASES])
def test_the_kernel_agrees_with_its_reference(op, choices, target):
    assert op.check(replace(target, tuning=replace(METAL, **choices))) <= op_cases.ROUNDING[BF16]
