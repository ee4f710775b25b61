"""A streamed model gives the resident model's logits, whatever its pool and its caller."""

import copy
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import numpy as np
import pytest
import streamed
from mlx_lm.generate import generate_step
from mlx_lm.sample_utils import make_logits_processors
from small_model import References, worst
from streamed import EXPERTS, LAYER_BYTES, load_model, read_in_turns, same, tokens

from dsv4_mlx import Session
from dsv4_mlx import cache as caches
from dsv4_mlx.cli import main
from dsv4_mlx.streaming import experts

# The fewest allowed, one layer, and nearly everything.
POOLS = [2, EXPERTS, 3 * EXPERTS - 1]


def compile_steps(model):
    """Only a GPU's backend does so by itself."""
    if model.backend.target is None:
        model.backend = References()


def test_turns_of_every_length(folder, resident, monkeypatch):
    monkeypatch.setattr(experts, "WHOLE_FROM", 40)
    want = read_in_turns(resident, counts := [5, 1, 41, 1, 34, 3])
    for slots in POOLS:
        model = streamed.load(folder, slots)
        assert model.streaming.store.pools[0].count == slots
        assert same(read_in_turns(model, counts), want), slots


def test_mlx_lm_s_loop_which_builds_a_step_ahead(folder, resident):
    def steps(model):
        return np.stack([np.array(p) for _, p in generate_step(tokens(6)[0], model, max_tokens=5)])

    want = steps(resident)
    for slots in (2, 20):
        assert same(steps(streamed.load(folder, slots)), want), slots


@pytest.mark.parametrize("slots", [6, 40])
@pytest.mark.slow
def test_compiled_segments_with_a_batch_and_a_trim(folder, resident, slots):
    def run(model):
        cache = model.make_cache()
        logits = [model(tokens(10, batch=2), cache)]
        for seed in range(4):
            logits.append(model(tokens(1, seed, batch=2), cache))
            caches.trim(cache, seed == 2)
        return mx.concatenate(logits, axis=1)

    model = streamed.load(folder, slots)
    compile_steps(model)
    assert worst(run(model), run(resident)) < 1e-4
    assert model.runner._segments._graphs


@pytest.mark.parametrize("slots", [2, EXPERTS + 2, 2 * EXPERTS + 8])
def test_a_long_prompt_reads_each_expert_once(folder, resident, slots, short_sweeps):
    model, prompt = streamed.load(folder, slots), tokens(160)
    got, want = model.make_cache(), resident.make_cache()
    logits = model(prompt, got)
    assert model.streaming.counters().bytes_read == 3 * LAYER_BYTES
    chunks = [resident(prompt[:, at : at + 32], want) for at in range(0, 160, 32)]
    assert same(logits, mx.concatenate(chunks, axis=1))
    # So far back that the snapshot from the middle of the sweep is needed.
    assert caches.trim(got, 30) == caches.trim(want, 30) == 30
    assert same(model(tokens(1), got), resident(tokens(1), want))


def test_a_sweep_of_a_padded_batch(folder, resident, short_sweeps):
    def run(model, size):
        cache, prompt = model.make_cache(), tokens(48, batch=2)
        for entry in cache:
            entry.prepare(lengths=[48, 13])
        for at in range(0, 48, size):
            model(prompt[:, at : at + size], cache)
        for entry in cache:
            entry.finalize()
        return model(tokens(1, batch=2), cache)

    assert same(run(streamed.load(folder, 35), 48), run(resident, 16))


@pytest.mark.parametrize(
    "types",
    [
        [("IQ2_XXS", "Q2_K"), ("Q4_K", "Q4_K")],
        [("MXFP4", "IQ3_S")],
        [("Q8_0", "F16")],
        [("IQ2_XS", "Q6_K")],
    ],
    ids=lambda types: "-".join(sum(types, ())),
)
def test_ggufs(tmp_path, types):
    path = streamed.gguf(tmp_path / "model.gguf", *types)
    want = load_model(path)
    layers = [
        sum(p.nbytes for m in x.ffn.experts.matrices() for p in m.planes) for x in want.layers
    ]
    model = load_model(path, expert_cache_gb=sum(layers) / 2e9)
    assert [pool.count for pool in model.streaming.store.pools] < [10] * len(types)
    assert same(read_in_turns(model, [3, 1]), read_in_turns(want, [3, 1]))


@pytest.mark.parametrize("bits", [None, 3])
def test_mlx_folders(folder, tmp_path, bits):
    options = [f"--q-bits={bits}"] if bits else []
    assert main(["convert", f"--model={folder}", f"--mlx-path={tmp_path / 'out'}", *options]) == 0
    model, want = streamed.load(tmp_path / "out", 5), load_model(tmp_path / "out")
    assert same(read_in_turns(model, [6, 1]), read_in_turns(want, [6, 1]))


def in_layout(layout, folder, tmp_path):
    if layout == "gguf":
        return streamed.gguf(tmp_path / "model.gguf", *[("IQ2_XXS", "Q2_K")] * 2)
    if layout == "mlx":
        assert main(["convert", f"--model={folder}", f"--mlx-path={tmp_path / 'out'}"]) == 0
        return tmp_path / "out"
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["release", "gguf", "mlx"])
def test_every_way_to_decode_in_each_layout_and_pool(layout, folder, tmp_path, monkeypatch):
    monkeypatch.setattr("dsv4_mlx.engine.draft_length._STREAMED_TOKEN_COST", 0.1)

    def run(model):
        steps = [p for _, p in generate_step(tokens(6)[0], model, max_tokens=4)]
        cache = model.make_cache()
        for seed, count in enumerate([5, 1, 3, 1]):
            # The pass of three is like one that verifies drafts, of which two are wrong.
            steps += list(model(tokens(count, seed, batch=2), cache).flatten(0, 1))
            caches.trim(cache, 2 * (count == 3))
        session = Session(model, None, draft="context")
        fives = make_logits_processors(logit_bias={5: 100})
        session.generate([5] * 24, max_tokens=8, logits_processors=fives)
        assert session.stats.accepted
        session.generate(session.tokens, max_tokens=4)
        return np.array(mx.stack(steps)), session.tokens

    path = in_layout(layout, folder, tmp_path)
    (want, reply), config = run(resident := load_model(path)), resident.config
    stacks = resident.layers[0].ffn.experts.matrices()
    size = sum(plane.nbytes for m in stacks for plane in m.planes) / config.n_routed_experts
    count = config.n_routed_experts
    for slots in (config.num_experts_per_tok, count, count * len(resident.layers) - 1):
        model = load_model(path, expert_cache_gb=(slots + 0.5) * size / 1e9)
        assert model.streaming.store.pools[0].count == slots
        got, same_reply = run(model)
        assert same(got, want) and same_reply == reply, slots


def test_copies_and_threads_share_the_pool_in_turns(folder, resident):
    model, counts = streamed.load(folder, 3), [4, 1, 1, 1]
    want, other = read_in_turns(resident, counts), copy.deepcopy(model)
    assert other.streaming is model.streaming
    with ThreadPoolExecutor(2) as threads:
        results = list(threads.map(read_in_turns, [model, other], [counts] * 2))
    assert all(same(got, want) for got in [*results, read_in_turns(model, counts)])


def test_v41_with_a_sweep_segments_and_a_long_trim(v41, short_sweeps, monkeypatch):
    def run(model, size):
        cache, prompt = model.make_cache(), tokens(64)
        logits = [model(prompt[:, at : at + size], cache) for at in range(0, 64, size)]
        logits.append(model(tokens(1), cache))
        caches.trim(cache, 30)
        return mx.concatenate([*logits, model(tokens(1), cache)], axis=1)

    model = load_model(v41, expert_cache_gb=3e-4)
    assert model.streaming.nbytes < model.streaming.store.budget.needs.experts / 2
    if model.backend.target is None:
        monkeypatch.setattr(mx, "compile", lambda function: function)  # It would take minutes.
    compile_steps(model)
    assert worst(run(model, 64), run(load_model(v41), 32)) < 1e-4
    assert model.runner._segments._graphs
