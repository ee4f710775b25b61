"""Compiles, before the first prompt, the kernels that a conversation would otherwise wait for."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np

from ..backend import Op, checks
from ..backend.dry_run import DryRun
from ..cache import Step, sequence
from ..errors import Error
from ..models import Model
from ..models.drafter import Drafter
from ..ops.cursor import RING_SLACK
from ..ops.matmul import wide_tiles_from
from ..progress import bar
from ..runner.runner import CHUNK, DECODE_TOKENS, THROTTLED_FROM
from ..text.releases import END_THINK
from .constraint import Constraint
from .decoding import DecodeLoop
from .draft_length import MOST_DRAFTS
from .generation import Generation
from .grammar import Grammar
from .penalties import penalties
from .picker import Picker
from .prompts import Encoded
from .reply import Reply
from .sampler import Sampler
from .sequence import CachedSequence

_FAR = 1 << 17
"""A context at which top-k needs several rounds, and V4.1's indexer its candidates."""
_STEPS = 6
"""Decode steps in each trial, which is enough to complete a compressor's group."""


def warm_up(
    model: Model, drafter: Drafter | None = None, rows: int = 1, tokenizer: Any = None
) -> None:
    """Check and compile every variant of our kernels, for batches of up to `rows`. Then answer a
    few made-up prompts, which compiles MLX's own kernels and traces the decode steps.
    """
    if (target := model.backend.target) is None:
        return
    work: list[Callable[[], None]] = [
        partial(checks.build, target, op) for op in variants_of(model, drafter, rows)
    ]
    for number, count in enumerate(_trial_prompts(model)):
        work.append(partial(_try_alone, model, drafter, count, Sampler(number % 2, top_p=0.9)))
    if model.config.max_position_embeddings > MOST_DRAFTS + 1:
        work.append(partial(_try_most_drafts, model, drafter))
    if rows > 1:
        work.append(partial(_try_batches, model, drafter, rows))
        work.append(partial(_try_options, model, drafter, rows, tokenizer))
    with bar("Preparing kernels", len(work), " steps") as progress:
        for step in work:
            step()
            progress.update()
    mx.clear_cache()


def variants_of(model: Model, drafter: Drafter | None = None, rows: int = 1) -> list[Op]:
    """The op variants that up to `rows` sequences can need, at any length. Nothing is computed."""
    backend, window = model.backend, model.config.sliding_window
    assert backend.target is not None
    layers, dry = drafter.hidden_layers if drafter else (), DryRun(backend.target)
    model.backend = dry
    try:
        # A prompt so long that a prefill policy leaves layers out for some of it.
        cache = model.make_cache()
        model.read(mx.zeros((1, CHUNK), mx.int32), cache, hidden_layers=layers)
        model.catch_up(cache, hidden_layers=layers)
        for batch, count in _shapes(model, drafter, rows):
            tokens = mx.zeros((batch, count), mx.int32)
            # No group completes; groups of 4 complete; groups of 128 do too; and a long context.
            for offset in (0, 3, 127, _FAR):
                cache = model.make_cache()
                sequence.skip_ahead(cache, offset, batch)
                hidden = model.read(tokens, cache, hidden_layers=layers)[1]
                if offset != _FAR:
                    model.catch_up(cache, hidden_layers=layers)
            if drafter and batch == 1 and count <= window:
                step, pick = Step.at(dry, tokens, [0], [count]), Sampler().pick
                drafter.draft(model, hidden, step, drafter.make_cache(model), pick)
    finally:
        model.backend = backend
    return list(dry.ops)


def _shapes(model: Model, drafter: Drafter | None, rows: int) -> Iterator[tuple[int, int]]:
    """Of the tokens in a call. Only decode steps are batched."""
    yield from ((1, count) for count in _lengths(model))
    for batch in range(2, rows + 1):
        most = max(DECODE_TOKENS // batch, 1) if drafter else 1
        yield from ((batch, count) for count in range(1, most + 1))


def _lengths(model: Model) -> list[int]:
    """Of a call: every short one, and one at each threshold that changes a choice of kernel."""
    table, window = model.backend.tuning, model.config.sliding_window
    thresholds = [table.split_attention_below, table.dequantize_from, window, window + 1]
    thresholds += [RING_SLACK, RING_SLACK + 1, table.matvec_tokens + 1]
    used = model.config.num_experts_per_tok
    pairs = [table.sort_pairs_from, table.slab_pairs_from]
    pairs += {wide_tiles_from(layer.ffn.gate.weight.shape[0]) for layer in model.layers}
    thresholds += [-(-count // used) for count in pairs]
    reached = (threshold for threshold in thresholds if threshold <= CHUNK)
    return sorted({*range(1, DECODE_TOKENS + 2), *reached})


def _trial_prompts(model: Model) -> list[int]:
    # The last token of a prompt is read by the first decode step. The longest takes a snapshot.
    longest = model.config.max_position_embeddings - _STEPS
    lengths = [1, *(count + 1 for count in _lengths(model)), 2 * THROTTLED_FROM + 100]
    return [length for length in lengths if length < longest]


def _try_alone(model: Model, drafter: Drafter | None, count: int, sampler: Sampler) -> None:
    prompt = _prompt(model, count)
    loop, trial = (
        DecodeLoop(model, drafter),
        _trial(model, drafter, prompt, Picker(prompt, sampler)),
    )
    loop.join(trial)
    _decode(loop, 2 if drafter else _STEPS)
    loop.cancel(trial)
    trial.sequence.wait()


def _try_most_drafts(model: Model, drafter: Drafter | None) -> None:
    """The longest verifying pass. A first prompt of its length is not compiled, and this is."""
    cache, layers = model.make_cache(), drafter.hidden_layers if drafter else ()
    for count in (1, MOST_DRAFTS + 1):
        mx.eval(model.read(mx.zeros((1, count), mx.int32), cache, hidden_layers=layers))


def _try_batches(model: Model, drafter: Drafter | None, rows: int) -> None:
    """A batch that grows to `rows` and shrinks again."""
    loop = DecodeLoop(model, drafter, rows)
    for row in range(rows):
        # In phase with the others, so that some steps complete no group and others do.
        prompt = _prompt(model, 1 + row * _STEPS % 4)
        loop.join(_trial(model, drafter, prompt, Picker(prompt, Sampler(1, 0.9, seed=row))))
        _decode(loop, _STEPS)
    while loop.generations:
        loop.cancel(loop.generations[0])


def _try_options(model: Model, drafter: Drafter | None, rows: int, tokenizer: Any) -> None:
    """The ops of the filters, penalties, log probabilities and schemas."""
    prompt, loop = _prompt(model, 3), DecodeLoop(model, drafter, rows)
    sampler, processors = Sampler(1, 0.9, 5, 0.1), penalties(1, {0: 1, 1: 1}, 2, 1, 1)
    picker = Picker(prompt, sampler, None, processors, logprobs=2)
    loop.join(_trial(model, drafter, prompt, picker, score_prompt=True))
    if constraint := _trial_constraint(tokenizer):
        picker = Picker(prompt, Sampler(), constraint=constraint)
        loop.join(_trial(model, drafter, prompt, picker))
    _decode(loop, _STEPS)
    while loop.generations:
        loop.cancel(loop.generations[0])


def _trial_constraint(tokenizer: Any) -> Constraint | None:
    """A tokenizer that cannot serve a schema is an error only for a request that has one."""
    if tokenizer is None or tokenizer.backend_tokenizer.token_to_id(END_THINK) is None:
        return None
    try:
        return Constraint(tokenizer, Grammar.of_schema(tokenizer, {"type": "object"}), True, 2)
    except Error:
        return None


def _prompt(model: Model, count: int) -> np.ndarray:
    return np.arange(count, dtype=np.int32) % model.config.vocab_size


def _trial(
    model: Model,
    drafter: Drafter | None,
    prompt: np.ndarray,
    picker: Picker,
    score_prompt: bool = False,
) -> Generation:
    """One that has read its prompt, and is ready to decode."""
    reply = Reply(None, (), model.config.max_position_embeddings - len(prompt))
    trial = Generation(model, drafter, Encoded(prompt), picker, reply, score_prompt)
    trial.start_from(CachedSequence(model.make_cache()))
    if trial.unread:
        trial.read_prompt(trial.unread)
    trial.finish_prompt()
    return trial


def _decode(loop: DecodeLoop, steps: int) -> None:
    trials = list(loop.generations)
    for _ in range(steps):
        if loop.generations:
            loop.step()
    for trial in trials:
        if trial.error:
            raise trial.error
