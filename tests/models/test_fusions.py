"""The fusions of a one-token step spare launches and leave its result alone, also under hooks."""

from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest
from small_model import SETTINGS

from dsv4_mlx import edit, record
from dsv4_mlx.backend import Backend, checks
from dsv4_mlx.backend.op import Fusion
from dsv4_mlx.backend.tuning import CUDA
from dsv4_mlx.bench.measure import filled_cache
from dsv4_mlx.bench.random import random_model
from dsv4_mlx.cache import fork
from dsv4_mlx.errors import FallbackWarning
from dsv4_mlx.models.registry import read_config

CONFIG = read_config(
    SETTINGS
    | {"num_hidden_layers": 2, "compress_ratios": [128, 4], "num_hash_layers": 1}
    | {"num_attention_heads": 8, "n_routed_experts": 12}
)
SAME_BITS = {"fused_route": False, "fused_window": False, "fused_merge": False}
SAME_BITS |= {"fused_index_keys": 0}
# Each hook point that a fusion hides, or whose value it takes before the hook has seen it.
POINTS = ["ffn.input", "ffn.router_logits", "ffn.experts", "attn.heads", "attn.selected"]


class Counting(Backend):
    """Notes the ops that run. Their examples are checked elsewhere."""

    def __init__(self, target):
        super().__init__(target)
        self.ops = []

    def run(self, op, *args):
        self.ops.append(type(op).__name__)
        return op.kernel(self.target, *args)


@pytest.fixture(scope="module")
def decode(target):
    """decode(**choices): the logits and cache after two steps, of which one completes a group."""
    model = random_model(CONFIG, "release", dtype=mx.bfloat16, backend="reference")
    start = filled_cache(model, 302)

    def run(**choices):
        model.backend = Counting(replace(target, tuning=replace(CUDA, **choices), lazy=False))
        cache = fork(start)
        arrays = [model(mx.array([[token]]), cache) for token in (3, 7)]
        arrays += [x for entry in cache for _, x in sorted(entry.arrays.items())]
        return [np.array(x.astype(mx.float32)) for x in arrays], set(model.backend.ops)

    run.model, run.fused = model, run()
    return run


def assert_same(got, want):
    assert want[0].std() > 0.1
    assert all(np.array_equal(a, b) for a, b in zip(got, want, strict=True))


def test_they_take_the_place_of_the_separate_ops(decode):
    apart = {"Route", "FewExperts", "WindowRows", "Attend", "IndexQueries", "IndexScores"}
    together = {"RoutedExperts", "FusedAttention", "QueriesAndScores"}
    arrays, ops = decode(**SAME_BITS)
    assert ops - decode.fused[1] == apart and decode.fused[1] - ops == together
    assert_same(arrays, decode.fused[0])


@pytest.mark.parametrize("choice", ["fused_window", "fused_merge"])
def test_either_of_attention_s_works_without_the_other(decode, choice):
    assert_same(decode(**{choice: False})[0], decode.fused[0])


def test_the_router_s_logits_differ_only_by_rounding(decode):
    found = []
    for fused in (True, False):
        with record(decode.model, "layers.0.ffn.router_logits") as trace:
            decode(fused_router=fused)
        found.append(np.array(trace["layers.0.ffn.router_logits"]))
    assert np.linalg.norm(found[0] - found[1]) < 1e-5 * np.linalg.norm(found[1])


def test_recording_and_edits_that_change_nothing_leave_every_bit(decode):
    with record(decode.model, "layers.*.attn.shares") as trace:
        assert_same(decode()[0], decode.fused[0])
    assert np.allclose(trace["layers.1.attn.shares"].sum(axis=-1), 1, atol=1e-5)
    with edit(decode.model, {f"layers.1.{kind}": lambda x, _: x + 0 for kind in POINTS}):
        assert_same(decode()[0], decode.fused[0])


def test_the_router_sees_an_edit_of_its_input(decode):
    name = "layers.0.ffn.router_logits"
    with record(decode.model, name) as plain:
        decode()
    negate = {"layers.0.ffn.input": lambda x, _: -x}
    with edit(decode.model, negate), record(decode.model, name) as edited:
        decode()
    assert np.allclose(edited[name], -plain[name], atol=1e-4)


def test_a_fusion_that_fails_its_check_leaves_the_work_to_the_separate_kernels(target, monkeypatch):
    def fault_of(_, op):
        return "is wrong." if isinstance(op, Fusion) else None

    monkeypatch.setattr(checks, "fault_of", fault_of)
    model = random_model(CONFIG, "release", dtype=mx.bfloat16, backend="reference")
    start, logits = filled_cache(model, 302), []
    target = replace(target, tuning=replace(CUDA, fused_router=False), lazy=False)
    with pytest.warns(FallbackWarning, match="as separate launches"):
        for model.backend in (Counting(target), Backend(target)):
            logits.append(np.array(model(mx.array([[3]]), fork(start))))
    assert len({type(op) for op in model.backend.fallbacks}) == 3
    assert_same(logits[:1], logits[1:])
