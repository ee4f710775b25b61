"""The two steps of a streamed model's experts."""

from dataclasses import fields

import mlx.core as mx
from op_cases import BF16, IQ2, Q2, Q8, ROUNDING

from dsv4_mlx.backend.op import CHECK_SIZE
from dsv4_mlx.ops.few_experts import FewExperts
from dsv4_mlx.ops.split_experts import EarlyExperts, LateExperts


def test_the_two_steps_give_the_fused_op_s_bits(target):
    whole = FewExperts((IQ2, Q8), (Q2, Q8), BF16, 256, 256, 3, 10.0, tokens=8)
    settings = {field.name: getattr(whole, field.name) for field in fields(whole)}
    early, late = EarlyExperts(**settings), LateExperts(**settings)
    for op in (early, late):
        assert op.check(target) < ROUNDING[whole.dtype]
    x, chosen, *rest = whole.example(CHECK_SIZE)
    slots = mx.array([2, 0, 1, *[0] * 5])
    begun = early.kernel(target, x, chosen, *rest, mx.where(slots == 1, -1, slots))
    got = late.kernel(target, x, chosen, *rest, slots, *begun)
    assert mx.array_equal(got, whole.kernel(target, x, slots[chosen], *rest))
