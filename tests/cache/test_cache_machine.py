"""Whatever is done to a cache, in whatever order, it gives the logits of a cold run."""

import copy
import random
from dataclasses import dataclass

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models.cache import load_prompt_cache, save_prompt_cache, trim_prompt_cache
from small_model import small_model, small_model_41, some_tokens, worst

import dsv4_mlx
from dsv4_mlx import cache as caches
from dsv4_mlx.cache import LayerCache, history, layout
from dsv4_mlx.runner import runner

MODELS = pytest.mark.parametrize("make", [small_model, small_model_41], ids=["v4", "v41"])
LONGEST = 400
EDGES = [edge + by for edge in (0, 128, 256, 384) for by in (-17, -16, -4, -1, 0, 1, 3, 4, 16, 17)]


@pytest.fixture(autouse=True)
def _scaled_down(monkeypatch):
    dsv4_mlx.register()
    monkeypatch.setattr(history, "INTERVAL", 128)
    monkeypatch.setattr(runner, "_REREAD", 100)
    monkeypatch.setattr(LayerCache.reserve, "__defaults__", (layout.GROWTH // 8,))


@dataclass
class Held:
    cache: list
    rows: list
    """The tokens that each batch row should stand for."""


class Machine:
    """Each move is a method. Fresh tokens are random, so nothing stale can pass for right."""

    def __init__(self, make, seed, folder):
        model = make()
        self.model, self.cold, self.random = model, make(), random.Random(seed)
        self.file = str(folder / "cache.safetensors")
        self.pool = [Held(model.make_cache(), [[]])]

    def run(self, moves):
        kinds = [self.feed] * 4 + [self.trim] * 3 + [self.merge] * 2
        kinds += [self.rewind, self.fork, self.reload, self.filter, self.extract]
        for _ in range(moves):
            self.random.choice(kinds)(self.random.choice(self.pool))
            del self.pool[:-3]
        for held in self.pool:
            self.feed(held, [2] * len(held.rows))

    def feed(self, held, lengths=None):
        if lengths is None:
            lengths = [self._length(len(row)) for row in held.rows]
        width = max(*lengths, 1)
        fresh = [some_tokens(width, self.random.getrandbits(32)) for _ in lengths]
        for entry in held.cache if set(lengths) != {width} else ():
            entry.prepare(lengths=lengths, right_padding=[width - n for n in lengths])
        tokens, split = mx.array(fresh), self.random.choice([0, self.random.randrange(width)])
        parts = [part for part in (tokens[:, :split], tokens[:, split:]) if part.size]
        logits = mx.concatenate([self.model(part, held.cache) for part in parts], axis=1)
        for entry in held.cache:
            entry.finalize()
        for row, new, length, got in zip(held.rows, fresh, lengths, logits, strict=True):
            row += new[:length]
            if length:
                assert worst(got[:length], self.cold(mx.array([row]))[0, -length:]) < 1e-4
        assert all(entry.offsets == [len(row) for row in held.rows] for entry in held.cache)

    def _length(self, at):
        ahead = [edge - at for edge in EDGES if at < edge <= LONGEST]
        few = self.random.randrange(7)
        return self.random.choice(ahead) if ahead and self.random.random() < 0.6 else few

    def trim(self, held, n=None):
        longest = max(map(len, held.rows))
        behind = [longest - edge for edge in EDGES if edge < longest]
        if n is None:
            n = self.random.choice(self.random.choice([behind, [1, 2, 5, 9, 15, 16, 17]]))
        assert self.random.choice([caches.trim, trim_prompt_cache])(held.cache, n) == min(
            n, longest
        )
        held.rows = [row[: max(len(row) - n, 0)] for row in held.rows]

    def rewind(self, held):
        if len(held.rows) == 1:
            keep = self.random.randint(0, len(held.rows[0]))
            redone = caches.recomputed_by_trim(held.cache, len(held.rows[0]) - keep)
            kept = caches.rewind(held.cache, keep)
            if not self.model.layers[-1].plan.decoder:
                assert (kept, caches.recomputed_by_trim(held.cache, 0)) == (keep - redone, 0)
            assert keep - redone <= kept <= keep
            del held.rows[0][kept:]

    def fork(self, held):
        fork = self.random.choice([caches.fork, copy.deepcopy])
        self.pool.append(Held(fork(held.cache), copy.deepcopy(held.rows)))

    def reload(self, held):
        if self.random.random() < 0.5:
            save_prompt_cache(self.file, held.cache)
            held.cache = load_prompt_cache(self.file)
        else:
            mx.save_safetensors(self.file, *caches.to_arrays(held.cache))
            held.cache = caches.from_arrays(*mx.load(self.file, return_metadata=True))

    def merge(self, held):
        other = self.random.choice([*self.pool, Held(self.model.make_cache(), [[]])])
        if len(held.rows) + len(other.rows) > 3:
            return
        rows = [list(row) for row in held.rows + other.rows]
        pairs = list(zip(held.cache, other.cache, strict=True))
        if self.random.random() < 0.5:
            self.pool.append(Held([ours.merge([ours, theirs]) for ours, theirs in pairs], rows))
        else:
            for ours, theirs in pairs:
                ours.extend(theirs)
            held.rows = rows

    def filter(self, held):
        keep = self.random.sample(range(len(held.rows)), max(len(held.rows) - 1, 1))
        for entry in held.cache:
            entry.filter(keep)
        held.rows = [held.rows[row] for row in keep]

    def extract(self, held):
        row = self.random.randrange(len(held.rows))
        self.pool.append(Held([entry.extract(row) for entry in held.cache], [list(held.rows[row])]))
        assert caches.tokens_of(self.pool[-1].cache) == held.rows[row]


@MODELS
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.slow("[23]-*")
def test_any_sequence_of_moves_matches_a_cold_run(make, seed, tmp_path):
    Machine(make, seed, tmp_path).run(45)


@pytest.mark.parametrize(("make", "start"), [(small_model, 128), (small_model_41, 0)])
@pytest.mark.parametrize("on_kernels", [False, True])
@pytest.mark.slow("True-*")
def test_a_long_trim_of_a_cache_just_read_from_a_file(make, start, on_kernels, tmp_path, request):
    machine = Machine(make, 7, tmp_path)
    if on_kernels:
        machine.model.backend = request.getfixturevalue("kernels")
    (held,) = machine.pool
    machine.feed(held, [170])
    machine.reload(held)
    machine.trim(held, 35)
    assert caches.recomputed_by_trim(held.cache, 0) == 135 - start
    machine.merge(held)
    machine.feed(machine.pool[-1], [3, 0])
    machine.run(6)


@MODELS
def test_every_trim_around_a_snapshot(make):
    model, tokens = make(), some_tokens(150)
    want, cache = np.array(model(mx.array([tokens]))), model.make_cache()
    model(mx.array([tokens[:141] + some_tokens(5, seed=1)]), cache)
    for keep in range(122, 142):
        fork = caches.fork(cache)
        caches.trim(fork, 146 - keep)
        got = model(mx.array([tokens[keep : keep + 9]]), fork)
        assert worst(got, want[:, keep : keep + 9]) < 1e-4


@MODELS
def test_each_row_of_a_ragged_batch_equals_its_solo_run(make):
    model, lengths = make(), [1, 2, 3, 4, 125, 126, 127, 128, 129, 130]
    # Tokens without two scores at a top-k cut that differ only by float32 rounding.
    rows = [some_tokens(length + 5, seed=1000 + length) for length in lengths]
    cache = [LayerCache.merge([entry] * len(rows)) for entry in model.make_cache()]
    for entry in cache:
        entry.prepare(lengths=lengths, right_padding=[130 - n for n in lengths])
    padded = mx.array([row[:-5] + [0] * (135 - len(row)) for row in rows])
    read = mx.concatenate([model(padded[:, :67], cache), model(padded[:, 67:], cache)], axis=1)
    for entry in cache:
        entry.finalize()
    steps = [model(mx.array([[row[at]] for row in rows]), cache) for at in range(-5, 0)]
    for n, (row, length) in enumerate(zip(rows, lengths, strict=True)):
        got = mx.concatenate([read[n, :length], *(step[n] for step in steps)])
        assert worst(got, model(mx.array([row]))[0]) < 1e-4
