"""NVFP4 as MLX, mlx-lm, NVIDIA and llama.cpp store it, against the same values in float32."""

import gguf
import mlx.core as mx
import numpy as np
import pytest
from checkpoints import gguf_files, tiny
from checkpoints.release import E2M1, E4M3, Tensor

import dsv4_mlx
from dsv4_mlx.cli import main

EXPERTS = tiny.CONFIG["n_routed_experts"]


def nvidia(name, codes, scales, factors):
    for n in range(EXPERTS):
        stem = name.replace("experts.", f"experts.{n}.")
        yield Tensor(f"{stem}.weight", "U8", codes[n])
        yield Tensor(f"{stem}.weight_scale", "F8_E4M3", scales[n])
        yield Tensor(f"{stem}.weight_scale_2", "F32", np.array(factors[n]))
        yield Tensor(f"{stem}.input_scale", "F32", np.array(0.3, np.float32))


def mlx(name, codes, scales, factors):
    yield Tensor(f"{name}.weight", "U32", codes.view("<u4"))
    yield Tensor(f"{name}.scales", "U8", scales)


def mlx_lm(name, codes, scales, factors):
    yield from mlx(name, codes, scales, factors)
    yield Tensor(f"{name}.global_scale", "F32", factors * 448 * 6)


@pytest.fixture(scope="module")
def values(tmp_path_factory):
    return tiny.values(tiny.read(tiny.make(tmp_path_factory.mktemp("release"))))


def stored_and_widened(values, layout):
    rng, stored, wide = np.random.default_rng(0), [], []
    for name, data in values.items():
        if ".experts." not in name:
            stored.append(tiny.tensor_of(name, data))
        else:
            *rows, columns = data.shape
            codes = rng.integers(0, 16, data.shape, np.uint8)
            scales = rng.integers(0, 24, (*rows, columns // 16), np.uint8)
            factors = np.ones(EXPERTS, "f4") if layout is mlx else rng.random(EXPERTS, "f4") + 0.5
            data = E2M1[codes & 7] * np.where(codes & 8, -1, 1) * E4M3[scales].repeat(16, -1)
            data = (data * factors[:, None, None]).astype(np.float32)
            packed = codes[..., ::2] | codes[..., 1::2] << 4
            stored += layout(name.removesuffix(".weight"), packed, scales, factors)
        wide.append(tiny.tensor_of(name, data))
    return stored, wide


def logits(source, **options):
    return tiny.logits(dsv4_mlx.load_model(source, dtype="float32", backend="reference", **options))


@pytest.mark.parametrize("layout", [nvidia, mlx, mlx_lm])
def test_each_layout_loads_and_converts_without_loss(values, layout, tmp_path):
    stored, wide = stored_and_widened(values, layout)
    folder = tiny.write(tmp_path / "stored", stored)
    got = logits(folder)
    assert np.allclose(got, logits(tiny.write(tmp_path / "wide", wide)), atol=1e-4)
    main(["convert", "--model", str(folder), "--mlx-path", str(tmp_path / "out")])
    assert np.array_equal(logits(tmp_path / "out"), got)


@pytest.mark.parametrize("layout", [nvidia, mlx, mlx_lm])
def test_mlx_lm_loads_each_layout(values, layout, tmp_path):
    from mlx_lm.utils import load_model

    dsv4_mlx.register()
    folder = tiny.write(tmp_path / "stored", stored_and_widened(values, layout)[0])
    assert tiny.same_parameters(load_model(folder)[0], dsv4_mlx.load_model(folder))


@pytest.mark.parametrize("plane", ["weight_scale", "weight_scale_2"])
def test_scales_of_the_wrong_shape_or_none_are_refused(values, plane, tmp_path):
    stored, _ = stored_and_widened(values, nvidia)
    odd = [t._replace(data=t.data.repeat(3)) if t.name.endswith(plane) else t for t in stored]
    with pytest.raises(dsv4_mlx.Error, match=f"w1.{plane} is"):
        dsv4_mlx.load_model(tiny.write(tmp_path, odd))
    with pytest.raises(dsv4_mlx.Error, match="complete"):
        dsv4_mlx.load_model(tiny.write(tmp_path, [t for t in stored if not t.name.endswith(plane)]))


def test_a_gguf_s_global_scales(tmp_path):
    metadata, tensors = gguf_files.small()
    name, factors = "blk.0.ffn_up_exps", np.linspace(0.5, 2, 16, dtype=np.float32)
    tensors = [t._replace(type="NVFP4") if name in t.name else t for t in tensors]
    tensors += [gguf_files.Listed(f"{name}.{s}", "F32", (16,)) for s in ("scale", "input_scale")]
    path = gguf_files.write(tmp_path / "m.gguf", metadata, tensors, 1, {f"{name}.scale": factors})
    (raw,) = (t for t in gguf.GGUFReader(path).tensors if t.name == f"{name}.weight")
    want = gguf.dequantize(raw.data, raw.tensor_type) * factors[:, None, None]
    got = dsv4_mlx.load_model(path).layers[0].ffn.experts.w3.matrix.dequantize()
    assert mx.array_equal(got, mx.array(want))
