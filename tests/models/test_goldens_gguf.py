"""Logits of GGUF files against DeepSeek's reference code, run on `gguf.dequantize`'s weights."""

import json
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from checkpoints import gguf_files

import dsv4_mlx
from dsv4_mlx.layers.linear import matrix_of, module_for

GOLDENS = Path(__file__).parents[1] / "goldens" / "gguf"


@pytest.mark.parametrize("backend", ["reference", "kernels"])
@pytest.mark.parametrize("name", gguf_files.RECIPES)
@pytest.mark.slow("unsloth-*-kernels", "llamacpp-*-kernels", "ds4-q4-kernels")
def test_prefill_then_decode(name, backend, tmp_path, request):
    case = json.loads((GOLDENS / name / "case.json").read_text())
    golden = np.load(GOLDENS / name / "golden.npz")
    path = gguf_files.make_golden(name, case["seed"], tmp_path / "model.gguf")
    model = dsv4_mlx.load_model(path, dtype="float32", backend="reference", round_trips=False)
    path.unlink()
    if backend == "kernels":
        model.backend = request.getfixturevalue("kernels")
    want = golden["logits_unrounded"]
    # Only these columns were kept, and the other 128,768 would take most of the time.
    model.head = module_for(matrix_of(model.head).select(slice(want.shape[1])), nn.Linear)

    tokens, prefill, cache = mx.array(golden["tokens"])[None], case["prefill"], model.make_cache()
    parts = [tokens[:, :prefill], *(tokens[:, n : n + 1] for n in range(prefill, tokens.size))]
    got = np.concatenate([np.array(model(part, cache)[0]) for part in parts])[golden["positions"]]

    errors = np.linalg.norm(got - want, axis=-1) / np.linalg.norm(want, axis=-1)
    assert errors.max() <= 1e-4
