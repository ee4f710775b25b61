"""Muon for the layers' matrices and AdamW for the rest.

Weights that are treated alike live in one stack, since a step is bound by its kernel launches.
"""

import re
from collections import defaultdict
from typing import NamedTuple

import mlx.core as mx
from network import FORMATS, from_runs, storage_of, to_runs

Arrays = list[mx.array]
MUON_RATE = 0.02
ADAM_RATES = {"^embed": 0.02, "ape$": 0.01, "^head": 0.004, r"\.gate\.|weights_proj|fn$": 0.001}
DECAY = 2e-3
"""The share of each matrix that a step removes, at the full learning rate."""


class Group(NamedTuple):
    shape: tuple[int, ...]
    storage: str
    muon: bool
    rate: float


def _group_of(name: str, weight: mx.array) -> Group:
    adam = (rate for pattern, rate in ADAM_RATES.items() if re.search(pattern, name))
    rate = 0.01 if weight.ndim == 1 else next(adam, None)
    return Group(weight.shape, storage_of(name), rate is None, rate or MUON_RATE)


class Optimizer:
    def __init__(self, weights: dict[str, mx.array]) -> None:
        self.groups: dict[Group, list[str]] = defaultdict(list)
        for name, weight in weights.items():
            self.groups[_group_of(name, weight)].append(name)
        stacks = [mx.stack([weights[name] for name in names]) for names in self.groups.values()]
        self.state = {
            "stacks": stacks,
            "means": [mx.zeros_like(stack) for stack in stacks],
            "squares": [mx.zeros_like(stack) for stack in stacks],
            "steps": mx.array(0.0),
        }

    def named(self, stacks: Arrays, rounded: bool = False) -> list[tuple[str, mx.array]]:
        """Each weight; if `rounded`, as it will be released but with the gradient of its own."""
        weights = []
        for (group, names), stack in zip(self.groups.items(), stacks, strict=True):
            if rounded and group.storage in FORMATS:
                fixed = mx.stop_gradient(stack)
                stack = _round(fixed, group.storage) + (stack - fixed)
            parts = mx.split(stack, len(names)) if len(names) > 1 else [stack]
            weights += [(name, part.squeeze(0)) for name, part in zip(names, parts, strict=True)]
        return weights

    def update(self, gradients: Arrays, rate: mx.array) -> mx.array:
        """Clip the gradients and step, unless they are not finite. Returns their norm."""
        norm = mx.sqrt(sum(g.square().sum() for g in gradients))
        finite, clip = norm < mx.inf, 1 / mx.maximum(norm, 1.0)
        stacks, means, squares = (self.state[key] for key in ("stacks", "means", "squares"))
        steps = self.state["steps"] = self.state["steps"] + 1
        rate, unbias = rate * finite, mx.sqrt(1 - 0.98**steps) / (1 - 0.9**steps)
        for n, group in enumerate(self.groups):
            g = mx.where(finite, gradients[n] * clip, 0)
            means[n] = 0.9 * means[n] + 0.1 * g
            if group.muon:
                direction = _orthogonal(0.9 * means[n] + 0.1 * g)
            else:
                squares[n] = 0.98 * squares[n] + 0.02 * g.square()
                direction = unbias * means[n] / (mx.sqrt(squares[n]) + 1e-10)
            kept = stacks[n] * (1 - DECAY * rate) if len(group.shape) > 1 else stacks[n]
            stacks[n] = kept - group.rate * rate * direction
        return norm


def _orthogonal(stack: mx.array) -> mx.array:
    """Each matrix with its singular values moved near to one, by Newton-Schulz iteration."""
    rows, columns = stack.shape[-2:]
    x = stack.reshape(-1, rows, columns)
    x = x.swapaxes(1, 2) if rows > columns else x
    x = x * mx.rsqrt(x.square().sum(axis=(1, 2), keepdims=True) + 1e-20)
    for _ in range(5):
        gram = x @ x.swapaxes(1, 2)
        x = 3.4445 * x + (2.0315 * (gram @ gram) - 4.775 * gram) @ x
    x = x.swapaxes(1, 2) * (rows / columns) ** 0.5 if rows > columns else x
    return x.reshape(stack.shape)


def _round(stack: mx.array, storage: str) -> mx.array:
    format = FORMATS[storage]
    return from_runs(format.decode(*format.encode(to_runs(stack, storage))), storage, stack.shape)
