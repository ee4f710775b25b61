"""Steering directions: found from prompts, checked, saved and loaded."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, TypeAlias

import mlx.core as mx
import numpy as np

from ..errors import Error
from ..models import Model
from ..progress import bar
from ..runner.gradients import in_transformation
from . import vector_files
from .attach import layers_of
from .catalog import name_of
from .prompts import Prompts, encode_all
from .recording import record

SUBLAYERS = ("attn", "ffn")

FilePath: TypeAlias = str | os.PathLike[str]
Vectors: TypeAlias = mx.array | np.ndarray | Sequence[Any]
Directions: TypeAlias = Vectors | Mapping[int, Vectors] | FilePath


def find_directions(
    model: Model, tokenizer: Any, target: Prompts, contrast: Prompts, *, at: str = "ffn"
) -> mx.array:
    """`[layers, hidden]`: unit vectors from the mean output on `contrast` to that on `target`.

    Only each prompt's last token counts. A prompt is text, token ids or chat messages, as in
    `Session`. `at` is `ffn` or `attn`.
    """
    if at not in SUBLAYERS:
        raise Error(f"Directions are found at one output, 'ffn' or 'attn', not at {at!r}.")
    if in_transformation():
        raise Error(
            "`find_directions` has no gradient. Call it outside mx.grad, or take the means of "
            "dsv4_mlx.record's values, which have."
        )
    layers = layers_of(model)
    sets = [
        encode_all(model, tokenizer, target, "target"),
        encode_all(model, tokenizer, contrast, "contrast"),
    ]
    means = np.zeros((2, *_shape(model)))
    with bar("Reading prompts", sum(map(len, sets)), "prompt") as progress:
        for mean, prompts in zip(means, sets, strict=True):
            for ids in prompts:
                # All but the last token go into a cache first, so only that one is recorded.
                cache = model.make_cache()
                if len(ids) > 1:
                    model(mx.array([ids[:-1]]), cache)
                with record(model, name_of("*", f"{at}.output")) as trace:
                    model(mx.array([ids[-1:]]), cache)
                for layer in layers:
                    mean[layer] += np.array(trace[name_of(layer, f"{at}.output")])[0, 0]
                progress.update()
            mean /= len(prompts)
    difference = means[0] - means[1]
    # Equal means differ only by rounding error, which must not be scaled up to a unit vector.
    sizes = np.linalg.norm(means[0], axis=1)
    difference[np.linalg.norm(difference, axis=1) <= 1e-6 * sizes] = 0
    if not difference.any():
        raise Error("The two sets of prompts give the same outputs. Use sets that differ.")
    return mx.array(unit_directions(model, difference))


def load_directions(model: Model, path: FilePath) -> mx.array:
    """`[layers, hidden]`, from a file of `save_directions` or a ds4 vector file for this model."""
    return mx.array(vector_files.read(path, _shape(model)))


def save_directions(model: Model, path: FilePath, directions: Directions) -> None:
    """Write anything that `steer` takes to a safetensors file, as unit vectors."""
    vector_files.write(path, unit_directions(model, directions))


def layer_vectors(model: Model, directions: Directions) -> np.ndarray:
    """float64 `[layers, hidden]`, from any of the forms that `steer` takes."""
    layers, hidden = shape = _shape(model)
    if isinstance(directions, str | os.PathLike):
        vectors = vector_files.read(directions, shape).astype(np.float64)
    elif isinstance(directions, Mapping):
        vectors = np.zeros(shape)
        for layer, vector in directions.items():
            if not isinstance(layer, Integral) or not 0 <= int(layer) < layers:
                raise Error(f"There is no layer {layer!r}. Use numbers from 0 to {layers - 1}.")
            vectors[layer] = _numbers(vector, [(hidden,)])
    else:
        vectors = np.broadcast_to(_numbers(directions, [shape, (hidden,)]), shape)
    return vectors


def unit_directions(model: Model, directions: Directions) -> np.ndarray:
    """float32 `[layers, hidden]`, each row of length 1 or 0."""
    vectors = layer_vectors(model, directions)
    lengths = np.linalg.norm(vectors, axis=1, keepdims=True)
    # Unit vectors are not rescaled, so they keep their bits, and their caches, through a save.
    lengths[(lengths == 0) | (abs(lengths - 1) < 1e-6)] = 1
    return (vectors / lengths).astype(np.float32)


def _shape(model: Model) -> tuple[int, int]:
    layers_of(model)
    return model.config.num_hidden_layers, model.config.hidden_size


def _numbers(given: Any, shapes: list[tuple[int, ...]]) -> np.ndarray:
    wanted = " or ".join(str(list(shape)) for shape in shapes)
    try:
        # NumPy cannot read bfloat16.
        given = given.astype(mx.float32) if isinstance(given, mx.array) else given
        vectors = np.array(given, np.float64)
    except (TypeError, ValueError, RuntimeError):
        raise Error(f"Directions must be numbers of shape {wanted}, not {given!r:.60}.") from None
    if vectors.shape not in shapes:
        raise Error(
            f"The directions have shape {list(vectors.shape)}, but this model needs {wanted}. "
            "Make them for it with dsv4_mlx.explore.find_directions."
        )
    if not np.isfinite(vectors).all():
        raise Error("The directions hold NaN or infinity. Use zeros for a layer to leave alone.")
    return vectors
