"""What rewinding costs, and what the cache does and does not do around a call."""

import io
import itertools
import sys
from dataclasses import replace
from functools import partial

import mlx.core as mx
import numpy as np
import pytest
from ctrl_c import interrupts
from small_model import References, small_model, some_tokens, worst

import dsv4_mlx
from dsv4_mlx import cache as caches
from dsv4_mlx.bench.measure import filled_cache
from dsv4_mlx.cache import LayerCache, Layout, history, sequence, snapshots, tokens
from dsv4_mlx.cache.history import History
from dsv4_mlx.config.presets import PRESETS
from dsv4_mlx.hooks import Hook, Hooks
from dsv4_mlx.runner import graphs, runner


@pytest.fixture
def model(monkeypatch):
    monkeypatch.setattr(history, "INTERVAL", 128)
    return small_model()


def cache_of(model, *rows):
    parts = [model.make_cache() for _ in rows]
    for row, part in zip(rows, parts, strict=True):
        mx.eval(model(mx.array([row]), part))
    return [LayerCache.merge(entries) for entries in zip(*parts, strict=True)]


def assert_stands_for(model, cache, row):
    assert caches.tokens_of(cache) == row
    assert worst(model(mx.array([[1, 2]]), cache), model(mx.array([[*row, 1, 2]]))[:, -2:]) < 1e-4


def test_the_bounds_on_recomputation_and_on_snapshots_hold_up_to_a_million_tokens():
    flash, random, held, most = PRESETS["flash"], np.random.RandomState(0), History(), 0
    while held.length < 1 << 20:
        count = int(random.choice([1, 16, 1007, 2048, 4096]))
        due, held = (
            held.snapshots_due(count),
            held.extended(None, 0, count, "")._replace(tokens=tokens.Tokens()),
        )
        for position in due:
            held = held.with_snapshot(position, None)
        most = max(most, len(held.snapshots))
        # The dearest targets lie just before a snapshot.
        for target in [*(at - 1 for at in held.snapshots), held.length - 16, held.length - 17]:
            distance, cost = held.length - target, target - held.start_for(max(target, 0))
            assert cost <= (0 if distance <= 16 else 1024 if distance <= 8192 else distance)
    layouts = [Layout.of(flash, plan, mx.bfloat16, True) for plan in flash.plans]
    assert most * snapshots.nbytes(layouts) < 100e6


def test_a_call_reads_again_just_what_was_announced_and_snapshots_cost_no_pass(model, monkeypatch):
    passes, forward, cache = [], model.forward, model.make_cache()
    monkeypatch.setattr(
        model, "forward", lambda step, c: passes.append(step.tokens.size) or forward(step, c)
    )
    model(mx.array([some_tokens(300)]), cache)
    assert passes == [300]
    for trims, again in [([16], 0), ([17], 27), ([9, 9], 26), ([44], 0), ([45], 127), ([999], 0)]:
        fork = caches.fork(cache)
        assert caches.recomputed_by_trim(fork, sum(trims)) == again
        assert sum(caches.trim(fork, n) for n in trims) == min(sum(trims), 300)
        passes.clear()
        model(mx.array([[1]]), fork)
        assert sum(passes) == again + 1


def test_read_gives_the_features_of_every_token(model, monkeypatch):
    row = mx.array([some_tokens(20)])
    want = model.forward(*runner.differentiable_pass(model, row)).output()
    monkeypatch.setattr(runner, "CHUNK", 7)
    for got, wanted in zip(model.read(row, model.make_cache()), want, strict=True):
        assert worst(got, wanted) < 1e-4


def test_compiled_steps_snapshot_trim_and_batch(model, monkeypatch):
    rows = [some_tokens(170, seed) for seed in (0, 1)]
    logits, features = model.read(mx.array(rows))
    cache, starts = cache_of(model, rows[0][:121], rows[1][:126]), np.array([121, 126])
    # The CPU would spend a minute building fused kernels.
    monkeypatch.setattr(graphs.mx, "compile", lambda step: step)
    model.backend = References()
    for count, back in [(1, 0), (4, 2), (3, 3), (4, 0), (1, 0), *[(4, 0)] * 6, (4, 25), (2, 0)]:
        index = mx.arange(2)[:, None], mx.array(starts[:, None] + np.arange(count))
        got = model.read(mx.array(rows)[index], cache)
        assert worst(got[0], logits[index]) < 1e-4
        assert worst(got[1], features[index]) < 1e-4
        starts += count - caches.trim(cache, back)


def test_decode_reads_no_recent_token_and_leaves_nothing_lazy(model, monkeypatch):
    cache, fed, read = cache_of(model, some_tokens(100)), [], tokens.Tokens.read

    def checked(self):
        assert not any(held is recent for held, _, _ in self.recent for recent in fed[-4:])
        return read(self)

    def noted(self, held, row, count, plus=tokens.Tokens.plus):
        fed.append(held)
        return plus(self, held, row, count)

    with monkeypatch.context() as patch:
        patch.setattr(tokens.Tokens, "read", checked)
        patch.setattr(tokens.Tokens, "plus", noted)
        token = mx.array([[1]])
        for _ in range(70):
            token = model(token, cache).argmax(-1)
            mx.eval(token)
            (held,), graph = cache[0].histories, io.StringIO()
            kept = [dict(held.snapshots), [array for array, _, _ in held.tokens.recent]]
            mx.export_to_dot(graph, [entry.arrays for entry in cache], kept)
            assert "->" not in graph.getvalue()
    assert len(held.tokens.recent) < 64
    assert_stands_for(model, cache, some_tokens(100) + [each.item() for each in fed])


def test_nothing_makes_an_append_copy_the_rows():
    """Not a snapshot, a saved state, features, or a row that has left the batch."""
    model = small_model(compress_ratios=[0, 0, 128])
    cache = filled_cache(model, 1023, batch=2)
    cache[2].reserve(2, 1 << 22)
    kept = [entry.extract(0) for entry in cache]
    mx.eval([entry.state for entry in cache])
    mx.synchronize()
    mx.reset_peak_memory()
    before = mx.get_active_memory()
    for count in (1, 128):
        logits, features = model.read(mx.ones((2, count), mx.int32), cache)
        kept.append(features)
        mx.eval(logits)
        del logits
    assert mx.get_peak_memory() - before < cache[2].arrays["rows"].nbytes / 2


@pytest.mark.parametrize("action", ["call", "trim"])
def test_ctrl_c_at_any_line_leaves_a_valid_cache(model, action):
    row = some_tokens(150)
    start, checked = cache_of(model, row), set()
    files = {runner.__file__, sequence.__file__, sys.modules["dsv4_mlx.cache.entry"].__file__}
    caches.trim(start, 20 if action == "call" else 0)
    outcomes = {"call": [row[:130], [*row[:130], 7]], "trim": [row, row[:145]]}[action]
    cold = {len(each): model(mx.array([[*each, 1]]))[:, -1:] for each in outcomes}

    def act(cache):
        model(mx.array([[7]]), cache) if action == "call" else caches.trim(cache, 5)

    # A commit is a loop of three lines a layer, so a stride of five lands inside each one.
    for stop in itertools.count(step=5 if action == "call" else 1):
        cache = caches.fork(start)
        if not interrupts(partial(act, cache), files, stop):
            break
        held = caches.tokens_of(cache)
        assert held in outcomes
        found = (
            len(held),
            *(entry.arrays["window"] is start[n].arrays["window"] for n, entry in enumerate(cache)),
        )
        assert len(set(found[1:])) == 1
        if found not in checked:
            checked.add(found)
            assert worst(model(mx.array([[1]]), cache), cold[len(held)]) < 1e-4
    assert {length for length, *_ in checked} == set(cold)


def test_tokens_are_not_read_again_under_other_steering(model):
    class Steering(Hook):
        salt = "north"

    row = some_tokens(170)
    cache = cache_of(model, row[:140])
    model.hooks = Hooks((Steering(),))
    model(mx.array([row[140:]]), cache)
    model.hooks = Hooks()
    cache = caches.from_arrays(*caches.to_arrays(cache))
    caches.trim(cache, 25)
    with pytest.raises(dsv4_mlx.Error, match=r"128 to 145 .* other steering"):
        model(mx.array([[1]]), cache)
    caches.trim(cache, 5)
    assert_stands_for(model, cache, row[:140])


def test_each_row_of_a_batch_can_be_trimmed_by_its_own_count(model):
    rows, counts = [some_tokens(140, seed) for seed in range(3)], [0, 5, 30]
    cache = cache_of(model, *rows)
    sequence.trim_rows(cache, counts)
    got = model(mx.array([[1]] * 3), cache)
    for logits, row, count in zip(got, rows, counts, strict=True):
        assert worst(logits, model(mx.array([[*row[: 140 - count], 1]]))[0, -1:]) < 1e-4


def test_misuse_is_refused(model):
    cache, other = cache_of(model, [1, 2, 3], [4]), replace(model.make_cache()[0].layout, window=64)
    for misuse, message in [
        (lambda: caches.trim(cache, -1), "0 or more"),
        (lambda: caches.rewind(model.make_cache(), 1.5), "integer"),
        (lambda: caches.trim([object()], 1), "make_cache"),
        (lambda: caches.tokens_of(cache), "holds 2"),
        (lambda: cache[0].extract(2), "holds 2"),
        (lambda: cache[0].extend(LayerCache(other)), "one model"),
        (lambda: cache[0].prepare(left_padding=[1, 0]), "on the right"),
        (lambda: cache[0].prepare(lengths=[-1, 2]), "each batch row"),
    ]:
        with pytest.raises(dsv4_mlx.Error, match=message):
            misuse()
    cache[1].trim(1)
    with pytest.raises(dsv4_mlx.Error, match="different positions"):
        model(mx.array([[1], [2]]), cache)
