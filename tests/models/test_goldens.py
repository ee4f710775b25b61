"""Logits against those of DeepSeek's reference code, on seeded tiny checkpoints.

The expected logits were computed in float32 by that code's `model.py`, with plain torch for its GPU
kernels and unquantised inputs to the linear layers. The error at a position is
`norm(got - want) / norm(want)`. With round trips on, one flipped rounding can change a top-k
choice, so those runs are held to quantiles and the run without them to its maximum.
"""

import hashlib
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

import dsv4_mlx
from dsv4_mlx.backend import Backend
from dsv4_mlx.cache import LayerCache, Step
from dsv4_mlx.formats.rows import E2M1, Fp4Keys, Fp8Rows, hadamard
from dsv4_mlx.layers.linear import look_up, project

# dtype, round trips, and the limit at each percentile of the errors
RUNS = {
    "unrounded": (mx.float32, False, {100: 1e-4}),
    "float32": (mx.float32, True, {50: 1e-3, 90: 5e-3}),
    "bfloat16": (mx.bfloat16, True, {50: 2e-2, 90: 5e-2}),
}


def errors(got, want):
    return np.linalg.norm(np.array(got) - want, axis=-1) / np.linalg.norm(want, axis=-1)


@pytest.fixture(params=["reference", "kernels"])
def backend(request):
    return Backend() if request.param == "reference" else request.getfixturevalue("kernels")


def load(case, run, backend):
    dtype, round_trips, _ = RUNS[run]
    model = dsv4_mlx.load_model(case.folder, dtype=dtype, round_trips=round_trips)
    model.backend = backend
    return model


@pytest.mark.parametrize("name", ["flash", "pro"])
def test_the_checkpoints_are_those_the_logits_came_from(golden, name):
    case = golden(name)
    for shard, digest in case.case["sha256"].items():
        assert hashlib.sha256((case.folder / shard).read_bytes()).hexdigest() == digest


@pytest.mark.parametrize("run", RUNS)
@pytest.mark.parametrize("name", ["flash", "pro"])
@pytest.mark.slow(
    "kernels-*-float32",
    "kernels-pro-unrounded",
    "kernels-flash-bfloat16",
    "reference-pro-unrounded",
)
def test_prefill_then_decode(golden, name, run, backend, record_property):
    case = golden(name)
    model, tokens = load(case, run, backend), mx.array(case.arrays["tokens"])[None]
    cache, prefill = model.make_cache(), case.case["prefill"]
    logits = [model(tokens[:, :prefill], cache)]
    # The references have no separate path for one token, and the unrounded run checks that size.
    size = 5 if backend.target is None and model.round_trips else 1
    for at in range(prefill, tokens.shape[1], size):
        logits.append(model(tokens[:, at : at + size], cache))
        mx.eval(logits[-1])
    got = mx.concatenate(logits, axis=1)[0, mx.array(case.arrays["positions"])]
    error = errors(got, case.arrays["logits" if RUNS[run][1] else "logits_unrounded"])
    for percentile, limit in RUNS[run][2].items():
        record_property(f"p{percentile}", float(np.percentile(error, percentile)))
        assert np.percentile(error, percentile) <= limit


@pytest.mark.parametrize("run", ["unrounded", "float32"])
@pytest.mark.parametrize("name", ["flash", "pro"])
def test_mtp_head(golden, name, run):
    case = golden(name)
    model, tokens = load(case, run, Backend()), mx.array(case.arrays["tokens"])[None]
    count, (head,) = tokens.shape[1] - 1, model.mtp
    cache = [*model.make_cache(), LayerCache(model.layout(head))]
    for entry in cache:
        entry.reserve(1, count)
    _, streams = model.forward(
        Step.at(model.backend, tokens[:, :-1], [0], [count]), cache[:-1]
    ).output()
    step = Step.at(model.backend, tokens[:, 1:], [0], [count])
    x = head.predict(streams, look_up(model.embed, step.tokens, model.dtype), step, cache[-1])
    got = project(model.backend, x, precise=[model.head])[0][0]
    want = case.arrays["mtp_logits" if RUNS[run][1] else "mtp_logits_unrounded"]
    percentile, limit = next(iter(RUNS[run][2].items()))
    error = errors(got[mx.array(case.arrays["mtp_positions"])], want)
    assert np.percentile(error, percentile) <= limit


@pytest.fixture(scope="module")
def trips():
    return dict(np.load(Path(__file__).parents[1] / "goldens" / "v4" / "roundtrip.npz"))


def test_round_trips(trips):
    rows, keys = Fp8Rows(512, mx.float32), Fp4Keys(128, mx.float32)
    assert np.array_equal(rows.unpack(rows.pack(mx.array(trips["kv_in"]))), trips["kv_out"])
    assert np.array_equal(keys.unpack(keys.pack(mx.array(trips["fp4_in"]))), trips["fp4_out"])
    assert np.array_equal(E2M1.decode(*E2M1.encode(mx.array(trips["fp4_in"]))), trips["fp4_out"])
    assert np.allclose(hadamard(mx.array(trips["hadamard_in"])), trips["hadamard_out"], atol=1e-5)


ROUND_TRIP = """
using Rows = ROWS;
const int lane = thread_index_in_simdgroup, row = threadgroup_position_in_grid.x;
for (int chunk = lane; chunk < (Rows::WIDTH + 255) / 256 * 32; chunk += 32) {
  float v[8] = {};
  const device uint4* words = dsv4::words_of(x + row * Rows::WIDTH);
  if (chunk < Rows::WIDTH / 8) dsv4::load_chunk<float>(words, chunk, v);
  if (TRANSFORM) {
    Rows::basis(v, chunk);
    dsv4::PlainRows<float, Rows::WIDTH>::store(out + row * 4 * Rows::WIDTH, chunk, v);
  } else {
    Rows::store(out + row * Rows::BYTES, chunk, v);
  }
}
"""


def test_round_trips_in_the_kernels(trips, target, monkeypatch):
    """The kernels' rounding code on its own, since whole kernels would norm the ties away."""
    from dsv4_mlx.backend import sources

    header, real = sources.kernel("window")[0], sources.kernel
    monkeypatch.setattr(
        sources, "kernel", lambda name: (header, ROUND_TRIP) if name == "trip" else real(name)
    )

    def run(rows, x, transform=False):
        return target.launch(
            "trip",
            {"x": mx.array(x)},
            {"out": ((len(x), 4 * rows.width if transform else rows.nbytes), mx.uint8)},
            groups=(len(x), 1, 1),
            simds=1,
            template={"T": mx.float32, "TRANSFORM": transform},
            defines={"ROWS": rows.kernel_type},
        )[0]

    rows, keys = Fp8Rows(512, mx.float32), Fp4Keys(128, mx.float32)
    assert np.array_equal(rows.unpack(run(rows, trips["kv_in"])), trips["kv_out"])
    assert np.array_equal(keys.unpack(run(keys, trips["fp4_in"])), trips["fp4_out"])
    transformed = run(keys, trips["hadamard_in"], transform=True).view(mx.float32)
    assert np.allclose(transformed, trips["hadamard_out"], atol=1e-5)
