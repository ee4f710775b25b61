"""What the compressed rows, the indexer and the MTP head of an exported model are worth."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from corpus import spread
from mlx.utils import tree_flatten
from network import cross_entropy, draft_logits

import dsv4_mlx
from dsv4_mlx.backend import Backend, Op
from dsv4_mlx.layers.linear import matrix_of
from dsv4_mlx.models import Model
from dsv4_mlx.models.registry import make_model
from dsv4_mlx.ops.attend import Attend, KVView
from dsv4_mlx.ops.index_scores import IndexScores
from dsv4_mlx.runner.runner import differentiable_pass


class WindowOnly(Backend):
    def run(self, op: Op, *args: Any) -> Any:
        if isinstance(op, Attend):
            args = tuple(KVView(a.ring, a.new_kv) if isinstance(a, KVView) else a for a in args)
        return super().run(op, *args)


class RandomPicks(Backend):
    def run(self, op: Op, *args: Any) -> Any:
        result = super().run(op, *args)
        if isinstance(op, IndexScores):
            return mx.where(result > -mx.inf, mx.random.uniform(shape=result.shape), result)
        return result


def dequantised(model: Model) -> Model:
    """The same values in float32, which a CPU multiplies by many times faster."""
    weights = dict(tree_flatten(model.parameters()))
    for name, module in model.named_modules():
        if "scales" in module:
            weights[f"{name}.weight"] = matrix_of(module).dequantize()
            del weights[f"{name}.scales"]
    dense = make_model(model.config, mtp=True).load_weights(list(weights.items()))
    dense.set_dtype(mx.float32)
    return dense


def evaluate(folder: Path, text: Path, *, windows: int, length: int) -> None:
    """Print an exported model's held-out loss, whole and with parts of it disabled."""
    model, tokenizer = dsv4_mlx.load(folder, dtype=mx.float32, backend="reference")
    model = dequantised(model)
    ids = np.array(tokenizer.encode(text.read_text(encoding="utf-8")))
    variants = {
        "normal": Backend(),
        "compressed rows hidden": WindowOnly(),
        "random picks": RandomPicks(),
    }
    mx.random.seed(0)
    results, agreement = {name: [] for name in variants}, []
    for window in mx.array(spread(ids, windows, length + 1))[:, None]:
        tokens, following = window[:, :-1], window[:, 1:]
        for name, backend in variants.items():
            step, cache = differentiable_pass(model, tokens)
            logits, streams = model.forward(replace(step, backend=backend), cache).output()
            results[name].append(cross_entropy(logits, following).item())
            if name == "normal":
                drafted = draft_logits(model, streams, following, step).argmax(axis=-1)
                agreement.append((drafted[:, :-1] == logits.argmax(axis=-1)[:, 1:]).mean().item())

    print(f"Held-out loss in nats a token, on {windows} sequences of {length} tokens:")
    for name, values in results.items():
        line = f"  {name:24}{np.mean(values):.4f}"
        if name != "normal" and windows > 1:
            rise = np.subtract(values, results["normal"])
            line += f"  ({rise.mean():+.4f}, standard error {rise.std(ddof=1) / windows**0.5:.4f})"
        print(line)
    print(f"MTP top-1 agreement with the model: {np.mean(agreement):.1%}")
