"""Scores a checkpoint on text, alone or against a reference."""

from __future__ import annotations

import math
import shutil
import tempfile
from collections.abc import Iterator
from typing import Any

import mlx.core as mx
import numpy as np

from ..backend import Backend
from ..checkpoint import build, memory
from ..checkpoint.checkpoint import Checkpoint
from ..checkpoint.layerwise import Layerwise
from ..checkpoint.tensors import from_disk
from ..errors import Error
from ..progress import amount, bar
from ..text.corpus import windows

Windows = list[list[int]]

_WORKING_SHARE = 0.1
"""Of memory, kept free of weights: one window's logits alone take a gigabyte."""
_SWEEP_TOKENS = 1 << 16
"""How many tokens share one read of the weights, when those come a layer at a time."""


def windows_for(
    checkpoint: Checkpoint, tokenizer: Any, text: str, context: int, limit: int | None
) -> Windows:
    found, size = windows(tokenizer, text, context, limit), checkpoint.config.vocab_size
    if (largest := max(map(max, found))) >= size:
        raise Error(
            f"The tokenizer gives id {largest}, but {checkpoint} has vocab_size = {size}. "
            "Use the tokenizer that came with these weights."
        )
    return found


def score(
    checkpoint: Checkpoint,
    reference: Checkpoint | None,
    text: Windows,
    dtype: mx.Dtype,
    backend: Backend,
    dense_bits: int | None = None,
    layerwise: bool = False,
) -> dict[str, float]:
    """Means over every token but each window's first, in nats. The reference is never rounded.

    `layerwise` holds one layer in memory at a time, as for any model that does not fit.
    """
    options = {"dtype": dtype, "backend": backend, "layerwise": layerwise}
    count = sum(len(window) - 1 for window in text)
    sums = dict.fromkeys(["loss", *(["reference_loss", "kl", "top1"] if reference else [])], 0.0)
    # The reference's answers wait on disk, since two such models never fit in memory together.
    with tempfile.TemporaryFile() as saved:
        if reference is not None:
            _require_space(count * reference.config.vocab_size * 4)
            for n, logs in enumerate(_log_probabilities(reference, text, **options)):
                sums["reference_loss"] += _loss(logs, text[n])
                np.save(saved, np.array(logs, copy=False))
            saved.seek(0)
        for n, logs in enumerate(
            _log_probabilities(checkpoint, text, **options, dense_bits=dense_bits)
        ):
            sums["loss"] += _loss(logs, text[n])
            if reference is not None:
                wanted = mx.array(np.load(saved))
                sums["kl"] += float((mx.exp(wanted) * (wanted - logs)).sum(axis=-1).sum())
                sums["top1"] += int((wanted.argmax(axis=-1) == logs.argmax(axis=-1)).sum())
    means = {key: total / count for key, total in sums.items()}
    results = {"tokens": count, "loss": means["loss"], "perplexity": _exp(means["loss"])}
    if reference is not None:
        results["reference_perplexity"] = _exp(means["reference_loss"])
        results |= {"kl_divergence": max(means["kl"], 0.0), "top1_agreement": means["top1"]}
    return results


def _log_probabilities(checkpoint: Checkpoint, text: Windows, **options: Any) -> Iterator[mx.array]:
    """`[tokens - 1, vocabulary]` for each window."""
    for logits in _logits(checkpoint, [window[:-1] for window in text], **options):
        logs = logits[0] - mx.logsumexp(logits[0], axis=-1, keepdims=True)
        if not mx.isfinite(logs).all().item():
            raise Error(
                f"{checkpoint} gives logits that are not finite. "
                "Check the kernels with `dsv4 doctor`; if they pass, the weights are damaged."
            )
        yield logs


def _logits(
    checkpoint: Checkpoint, text: Windows, layerwise: bool, **options: Any
) -> Iterator[mx.array]:
    model, entries = build.skeleton(checkpoint, **options)
    build.attach_tables(model, checkpoint)
    model.early_exit = "off"  # Every position is scored.
    entries = [entry for entry in entries if not entry.slot.path.startswith("mtp.")]
    try:
        weights = sum(map(memory.entry_bytes, entries))
        if layerwise or weights > (1 - _WORKING_SHARE) * memory.capacity().nbytes:
            runner = Layerwise(model, entries, from_disk(checkpoint.folder.path))
            step = max(1, _SWEEP_TOKENS // len(text[0]))
            for start in range(0, len(text), step):
                yield from runner.logits(text[start : start + step], "Scoring, layer by layer")
            return
        build.fill(model, entries, checkpoint)
        with bar("Scoring", sum(map(len, text)), " tokens") as progress:
            for window in text:
                yield model(mx.array([window]), cache=model.make_cache())
                progress.update(len(window))
    finally:
        # The next model needs the room at once, whoever still holds this one.
        for entry in entries:
            entry.slot.fill(entry.outline())
        mx.clear_cache()


def _loss(logs: mx.array, window: list[int]) -> float:
    return -float(mx.take_along_axis(logs, mx.array(window[1:])[:, None], axis=-1).sum())


def _exp(loss: float) -> float:
    return math.exp(min(loss, 700))


def _require_space(nbytes: int) -> None:
    folder = tempfile.gettempdir()
    if nbytes > (free := shutil.disk_usage(folder).free):
        raise Error(
            f"The reference's predictions need {amount(nbytes)} in {folder}, which has "
            f"{amount(free)} free. Pass a smaller --max-tokens, or set TMPDIR to a larger disk."
        )
