"""Rewrites a tiny release as other programs pack it, without changing a value."""

import json
import re
import shutil

import mlx.core as mx
import numpy as np

from . import tiny
from .release import Tensor, write_safetensors

_EXPERT = re.compile(r"(?<=experts)\.\d+")


def as_mlx(tensors):
    """FP8 and FP4 as MLX's mxfp8 and mxfp4, with each layer's experts stacked. By name."""
    stacks = {}
    for name, kind, data in sorted(tensors.values(), key=lambda t: (len(t.name), t.name)):
        if kind == "F8_E8M0":
            weight = tensors[name.removesuffix("scale") + "weight"]
            rows, columns = weight.data.shape
            columns = columns // (32 if weight.dtype == "F8_E4M3" else 16)
            data = data.repeat(rows // len(data), 0).repeat(columns // data.shape[1], 1)
            name, kind = name + "s", "U8"
        elif kind in ("F8_E4M3", "I8"):
            kind, data = "U32", data.view("<u4")
        stacks.setdefault((_EXPERT.sub("", name), kind), []).append(data)
    return {
        name: Tensor(name, kind, np.stack(parts) if ".experts." in name else parts[0])
        for (name, kind), parts in stacks.items()
    }


def write(folder, source, tensors, rules=(), **config):
    """The tensors renamed and indexed, with `source`'s tokenizer and its config changed."""
    tensors = [tensor._replace(name=tiny.renamed(tensor.name, rules)) for tensor in tensors]
    settings = json.loads((source / "config.json").read_text()) | config
    settings.pop("quantization_config")
    tiny.write(folder, tensors, settings)
    index = {"weight_map": {tensor.name: "model.safetensors" for tensor in tensors}}
    (folder / tiny.INDEX).write_text(json.dumps(index))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(source / name, folder)
    return folder


def omlx(folder, source, tensors, affine=None):
    """oMLX's V4.1 pack. `affine` has tables for its index; else the release's go in `engram/`."""
    rules = [(r"^(?!vision|aligner|image_)", "language_model."), (r"\.mlp\.", ".ffn.")]
    held = as_mlx({name: t for name, t in tensors.items() if ".engram.embed." not in name})
    formats = {
        tiny.renamed(name, rules).removesuffix(".scales"): {"bits": bits, "mode": f"mxfp{bits}"}
        for name in held
        if name.endswith(".scales")
        for bits in [4 if ".experts." in name else 8]
    }
    tables = {}
    for number, key in enumerate(name for name in tensors if name.endswith("engram.embed.weight")):
        stem, file = key.removesuffix(".weight"), f"engram/model-{number}.safetensors"
        module = f"language_model.{stem}"
        if affine is None:
            (folder / "engram").mkdir(parents=True, exist_ok=True)
            # The release's shard holds Engram's other tensors too, which the pack has again.
            shard = [t for name, t in tensors.items() if name.startswith(stem[: -len("embed")])]
            write_safetensors(folder / file, shard)
            keys = {"weight_key": key, "scale_key": f"{stem}.scale"}
        else:
            file, planes = "model.safetensors", {"weight": "weight", "scale": "scales"}
            keys = {f"{k}_key": f"{module}.{v}" for k, v in (planes | {"bias": "biases"}).items()}
        tables[module] = keys | {"weight_file": file, "scale_file": file}
    pack = {"version": 1, "quantized_modules": formats, "engram_tables": tables}
    return write(folder, source, [*held.values(), *(affine or ())], rules, omlx_deepseek_v41=pack)


def affine_tables(tensors, bits, group):
    """New Engram tables that affine codes and FP8 both hold exactly. Gives both, by tensor."""
    random, affine, fp8 = np.random.RandomState(bits), [], {}
    for name in [name for name in tensors if name.endswith("engram.embed.weight")]:
        stem, (rows, width) = name.removesuffix("weight"), tensors[name].data.shape
        codes, half = random.randint(0, 1 << bits, (rows, width)), 1 << bits - 1
        exponents = random.randint(-bits, 2 - bits, (rows, width // group))
        stream = (codes[..., None] >> np.arange(bits) & 1).reshape(rows, -1)
        words = np.packbits(stream.astype("u1"), axis=1, bitorder="little").view("<u4")
        scales = mx.array(np.exp2(exponents), mx.bfloat16)
        planes = {"weight": words, "scales": scales, "biases": -half * scales}
        affine += [tiny.tensor_of(stem + plane, array) for plane, array in planes.items()]
        values = np.array(mx.to_fp8(mx.array(codes - half, mx.float32)))
        powers = (exponents + 127).astype("u1").repeat(group // 32, axis=1)
        fp8[name] = Tensor(name, "F8_E4M3", values)
        fp8[stem + "scale"] = Tensor(stem + "scale", "F8_E8M0", powers)
    return affine, fp8
