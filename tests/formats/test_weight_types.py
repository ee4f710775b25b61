"""Each GGUF type gives the logits of its values, as the `gguf` package widens them to float32."""

from dataclasses import replace

import gguf
import mlx.core as mx
import numpy as np
import pytest
from checkpoints import gguf_files
from op_cases import BF16, Q8

import dsv4_mlx
from dsv4_mlx.formats.blocks import GGUF_FORMATS, UNMOVED
from dsv4_mlx.formats.draw import Draw
from dsv4_mlx.formats.matrix import Matrix, Nvfp4, random_matrix
from dsv4_mlx.ops.few_experts import FewExperts
from dsv4_mlx.ops.matmul import MatMul

FORMATS = GGUF_FORMATS | {"scaled NVFP4": Nvfp4(scaled=True)}
TOKENS = mx.array([[(7 * n * n + 3) % 320 for n in range(13)]])


def stored_and_widened(folder, types):
    """A model of one layer whose tensors have `types`, by part of their names, and its twin."""
    metadata, tensors = gguf_files.small()
    tensors = [
        t._replace(type=next((kind for part, kind in types.items() if part in t.name), t.type))
        for t in tensors
    ]
    path = gguf_files.write(folder / "stored.gguf", metadata, tensors, seed=1)
    values = {
        t.name: gguf.dequantize(t.data, t.tensor_type)
        for t in gguf.GGUFReader(path).tensors
        if t.tensor_type.name in GGUF_FORMATS
    }
    wide = [t._replace(type="F32") if t.name in values else t for t in tensors]
    twin = gguf_files.write(folder / "wide.gguf", metadata, wide, seed=1, data=values)
    return [dsv4_mlx.load_model(p, dtype="float32", backend="reference") for p in (path, twin)]


def logits(model, steps):
    cache = model.make_cache()
    return np.concatenate([model(TOKENS[:, step], cache)[0] for step in steps])


def assert_same_logits(folder, types, kernels, steps):
    model, twin = stored_and_widened(folder, types)
    want = logits(twin, steps)
    assert want.std() > 0.1
    assert np.linalg.norm(logits(model, steps) - want) <= 1e-5 * np.linalg.norm(want)
    model.backend = kernels
    # The cache rounds to FP8, where a value between two codes may go to either.
    assert np.linalg.norm(logits(model, steps) - want) <= 2e-3 * np.linalg.norm(want)


def test_a_model_that_mixes_types(tmp_path, kernels):
    types = {
        "gate_exps": "IQ1_M", "up_exps": "IQ2_S", "down_exps": "IQ3_S", "gate_shexp": "IQ1_S",
        "up_shexp": "IQ4_XS", "down_shexp": "Q3_K", "q_a.": "Q4_0", "kv.": "Q5_1", "q_b": "IQ4_NL",
        "output_a": "Q5_0", "output_b": "NVFP4", "embd": "Q4_1",
    }  # fmt: skip
    assert_same_logits(tmp_path, types, kernels, [slice(0, 1)])


@pytest.mark.slow
@pytest.mark.parametrize("name", GGUF_FORMATS)
def test_experts_of_each_type(name, tmp_path, prefill_kernels):
    steps = [slice(0, 9), slice(9, 10), slice(10, 13)]
    assert_same_logits(tmp_path, {"_exps": name}, prefill_kernels, steps)


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMATS)
def test_each_type_in_bfloat16(name, target):
    """CUDA has decoders of its own for bfloat16, which round each weight to it."""
    format = FORMATS[name]
    experts = FewExperts((format, Q8), (format, format), BF16, 2048, 256, 2, 10.0, tokens=1)
    for op in (experts, MatMul(format, BF16, BF16, 768, stacked=True, tile=32)):
        assert op.check(target) <= op.tolerance


@pytest.mark.parametrize("columns", [256, 512])
@pytest.mark.parametrize("format", UNMOVED, ids=lambda format: format.label)
def test_blocks_in_the_file_s_layout_give_the_same_bits(format, columns, target):
    draw = Draw()
    unmoved = random_matrix(UNMOVED[format], draw, 37, columns)
    raw = unmoved.planes[0].view(mx.uint8)
    want = gguf.dequantize(np.array(raw), gguf.GGMLQuantizationType[format.name])
    assert (
        np.allclose(unmoved.dequantize(), want, rtol=1e-6) and 0.5 < want.std() * columns**0.5 < 2
    )
    x = draw.normal(9, columns, dtype=BF16)
    products = [
        MatMul(matrix.format, BF16, BF16, columns, False, 32).kernel(target, x, matrix, None)
        for matrix in (unmoved, Matrix(format, format.from_gguf(raw)))
    ]
    assert mx.array_equal(*products)


@pytest.mark.parametrize("name", FORMATS)
def test_random_matrices_keep_the_size_of_their_inputs(name):
    values = random_matrix(FORMATS[name], Draw(), 32, 1024).dequantize()
    # Q4_0's codes, -8 to 7, have a mean of a ninth of their deviation.
    assert abs(values.mean()) < values.std() / 7
    assert 0.5 < 32 * values.std() < 2


@pytest.mark.parametrize("name", GGUF_FORMATS)
def test_pro_s_experts_fit_in_threadgroup_memory(name):
    both = (GGUF_FORMATS[name], GGUF_FORMATS["IQ2_S"])
    op = FewExperts(both, both, BF16, 7168, 3072, 6, 10.0, 1, w3=both[::-1])
    assert op.token_bytes >= 2 * op.width


def test_a_token_too_wide_for_threadgroup_memory_is_multiplied_without_tiles(target):
    both = (GGUF_FORMATS["IQ2_XS"], Q8)
    op = FewExperts(both, (Q8, Q8), mx.float32, 7168, 128, 1, 10.0, 1)
    assert op.token_bytes < 4 * op.width
    assert op.check(replace(target, tuning=replace(target.tuning, tiled_experts=True))) <= 1e-5
