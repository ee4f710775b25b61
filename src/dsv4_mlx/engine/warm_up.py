"""Compiles, before the first prompt, the kernels that a conversation would otherwise wait for."""

from __future__ import annotations

from itertools import islice

import mlx.core as mx
import numpy as np

from ..backend import Op, checks
from ..backend.dry_run import DryRun
from ..cache import Step, sequence
from ..models import Model
from ..models.drafter import Drafter
from ..progress import bar
from ..runner.runner import CHUNK, DECODE_TOKENS, THROTTLED_FROM
from .decoding import plain
from .sampler import Sampler
from .sequence import CachedSequence
from .speculative import speculate
from .stats import Stats

_FAR = 1 << 17
"""A context at which top-k needs several rounds, and V4.1's indexer its candidates."""
_REPLY = 6
"""Tokens generated after each trial prompt, which is enough to complete a compressor's group."""


def warm_up(model: Model, drafter: Drafter | None = None) -> None:
    """Check and compile every variant of our kernels. Then read a few made-up prompts, which
    compiles MLX's own kernels and traces the decode steps.
    """
    if (target := model.backend.target) is None:
        return
    ops, prompts = variants_of(model, drafter), _trial_prompts(model)
    with bar("Preparing kernels", len(ops) + len(prompts), " steps") as progress:
        for op in ops:
            checks.build(target, op)
            progress.update()
        for number, count in enumerate(prompts):
            _generate(model, drafter, count, Sampler(number % 2, top_p=0.9))
            progress.update()
    mx.clear_cache()


def variants_of(model: Model, drafter: Drafter | None = None) -> list[Op]:
    """The op variants that one sequence can need, at any length. Nothing is computed."""
    backend, window = model.backend, model.config.sliding_window
    assert backend.target is not None
    layers, dry = drafter.hidden_layers if drafter else (), DryRun(backend.target)
    model.backend = dry
    try:
        # A prompt so long that a prefill policy leaves layers out for some of it.
        cache = model.make_cache()
        model.read(mx.zeros((1, CHUNK), mx.int32), cache, hidden_layers=layers)
        model.catch_up(cache, hidden_layers=layers)
        for count in _lengths(model):
            tokens = mx.zeros((1, count), mx.int32)
            # No group completes; groups of 4 complete; groups of 128 do too; and a long context.
            for offset in (0, 3, 127, _FAR):
                cache = model.make_cache()
                sequence.skip_ahead(cache, offset)
                hidden = model.read(tokens, cache, hidden_layers=layers)[1]
                if offset != _FAR:
                    model.catch_up(cache, hidden_layers=layers)
            if drafter and count <= window:
                step, pick = Step.at(dry, tokens, [0], [count]), Sampler().pick
                drafter.draft(model, hidden, step, drafter.make_cache(model), pick)
    finally:
        model.backend = backend
    return list(dry.ops)


def _lengths(model: Model) -> list[int]:
    """Of a call: every short one, and one at each threshold that changes a choice of kernel."""
    table, window = model.backend.tuning, model.config.sliding_window
    thresholds = [table.split_attention_below, table.dequantize_from, window, window + 1]
    thresholds.append(-(-table.sort_pairs_from // model.config.num_experts_per_tok))
    reached = (threshold for threshold in thresholds if threshold <= CHUNK)
    return sorted({*range(1, DECODE_TOKENS + 2), 2 * DECODE_TOKENS + 1, *reached})


def _trial_prompts(model: Model) -> list[int]:
    # The last token of a prompt is read by the first decode step. The longest takes a snapshot.
    longest = model.config.max_position_embeddings - _REPLY
    lengths = [1, *(count + 1 for count in _lengths(model)), 2 * THROTTLED_FROM + 100]
    return [length for length in lengths if length < longest]


def _generate(model: Model, drafter: Drafter | None, count: int, sampler: Sampler) -> None:
    prompt = np.arange(count, dtype=np.int32) % model.config.vocab_size
    trial = CachedSequence(model.make_cache(), drafter.hidden_layers if drafter else ())
    if count > 1:
        trial.prefill(model, prompt[:-1], drafter is not None)
    trial.catch_up(model, drafter is not None)
    if drafter:
        runs = speculate(model, trial, prompt.tolist(), sampler, drafter, 2 * _REPLY, Stats())
    else:
        runs = plain(model, trial, int(prompt[-1]), sampler)
    list(islice(runs, 2 if drafter else _REPLY))
    trial.wait()
