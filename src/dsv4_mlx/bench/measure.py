"""Times a model through mlx-lm's own generation loop, since that is what users get."""

from __future__ import annotations

import time
from dataclasses import asdict
from functools import cache as cache_calls
from typing import Any, NamedTuple

import mlx.core as mx
from mlx_lm.generate import generate_step

from ..cache import LayerCache, sequence
from ..errors import Error
from ..formats.draw import Draw
from ..formats.rows import RowFormat
from ..models import Model
from ..streaming.slots import Counters, reads_of

DECODE_STEPS = 64
_CHUNK = 2048
"""mlx-lm's default prefill step."""
_SLAB = 16384
"""Random rows that are drawn at a time."""


def filled_cache(model: Model, tokens: int, batch: int = 1) -> list[LayerCache]:
    """A cache that stands at `tokens`, with random rows. It is good for timing and nothing else."""
    cache, drawn = model.make_cache(), cache_calls(_random_rows)
    sequence.skip_ahead(cache, tokens, batch)
    for entry in cache:
        for name, rows in entry.layout.buffers.items():
            # Adding to its zeros gives each layer a buffer of its own, from one draw.
            entry.arrays[name] = entry.arrays[name] + drawn(rows, *entry.arrays[name].shape[:2])
        mx.eval(entry.arrays)
    return cache


def _random_rows(rows: RowFormat, batch: int, count: int) -> mx.array:
    draw, slabs = Draw(), []
    for start in range(0, count, _SLAB):
        slabs.append(draw.rows(rows, batch, min(_SLAB, count - start)))
        mx.eval(slabs[-1])
    return mx.concatenate(slabs, axis=1)


class _Spent(NamedTuple):
    seconds: float
    reads: Counters

    @classmethod
    def so_far(cls, model: Model) -> _Spent:
        return cls(time.perf_counter(), reads_of(model))

    def since(self, earlier: _Spent) -> _Spent:
        return _Spent(self.seconds - earlier.seconds, self.reads - earlier.reads)


def _generate(
    model: Model, cache: list[LayerCache], tokens: int, steps: int
) -> tuple[_Spent, _Spent]:
    """What it takes to read all but the last of `tokens` new ones, and then `steps` more."""
    prompt = Draw(cache[0].offset).integers(0, model.config.vocab_size, tokens)
    mx.eval(prompt)

    def progress(done: int, _: int) -> None:
        if done == tokens - 1 and done not in read:
            # What V4.1's early exit left undone is part of the prefill, not of the first token.
            model.catch_up(cache)
        read.setdefault(done, _Spent.so_far(model))

    read: dict[int, _Spent] = {}
    times = []
    for _, logprobs in generate_step(  # noqa: B007
        prompt,
        model,
        max_tokens=steps + 1,
        prompt_cache=cache,
        prompt_progress_callback=progress,
        prefill_step_size=_prefill_step(model),
    ):
        times.append(_Spent.so_far(model))
    if not mx.isfinite(logprobs).all():
        raise Error("The model's logits are not finite. Please report the output of `dsv4 doctor`.")
    mx.synchronize()
    return read[tokens - 1].since(read[0]), times[-1].since(times[0])


def _prefill_step(model: Model) -> int:
    return model.streaming.prefill_tokens if model.streaming else _CHUNK


def measure(model: Model, context: int, *, prefill: bool = True) -> dict[str, Any]:
    """Prefill over the second half of `context`, then decode. Without `prefill`, decode alone."""
    half = context // 2
    # The same shapes once on a made-up cache, so that no kernel compiles while the clock runs.
    warm = min(context - half, _CHUNK + 1) if prefill else 1
    _generate(model, filled_cache(model, context - warm), warm, 8)
    mx.clear_cache()
    mx.reset_peak_memory()
    if prefill:
        cache = model.make_cache()
        prompt = Draw().integers(0, model.config.vocab_size, half)
        size = _prefill_step(model)
        list(generate_step(prompt, model, max_tokens=0, prompt_cache=cache, prefill_step_size=size))
    else:
        cache = filled_cache(model, context - 1)
    tokens = context - cache[0].offset
    reading, decoding = _generate(model, cache, tokens, DECODE_STEPS)
    row = {
        "context": context,
        "prefill_tps": round((tokens - 1) / reading.seconds, 1) if prefill else None,
        "decode_tps": round(DECODE_STEPS / decoding.seconds, 1),
        "cache_bytes": sum(entry.nbytes for entry in cache),
        "peak_bytes": mx.get_peak_memory(),
    }
    reads = {"prefill_reads": asdict(reading.reads), "decode_reads": asdict(decoding.reads)}
    return row | reads if model.streaming else row
