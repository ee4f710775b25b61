"""Full-size checkpoints as sparse files, from the tensor listings of published ones."""

import json
import math
import shutil
import struct

from . import gguf_files

WIDTHS = {"BF16": 2, "F32": 4, "U32": 4, "I64": 8, "I8": 1, "U8": 1, "F8_E4M3": 1, "F8_E8M0": 1}
PER_SHARD = 2000

# The listings of Pro's GGUF have no metadata, so it is Flash's with these.
PRO_KEYS = {
    "block_count": "num_hidden_layers",
    "embedding_length": "hidden_size",
    "attention.compress_ratios": "compress_ratios",
    "attention.head_count": "num_attention_heads",
    "attention.q_lora_rank": "q_lora_rank",
    "attention.output_group_count": "o_groups",
    "attention.indexer.top_k": "index_topk",
    "expert_count": "n_routed_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_weights_scale": "routed_scaling_factor",
}


def manifest(formats, name):
    return json.loads((formats / "manifests" / f"{name}.json").read_bytes())


def unfold(listing):
    for row in listing["tensors"]:
        for layer in row.get("layers", [0]):
            for expert in range(row.get("experts", 1)):
                yield row["name"].format(L=layer, E=expert), row.get("dtype"), row.get("shape")


def write_folder(formats, name, config, folder):
    folder.mkdir()
    shutil.copyfile(formats / "configs" / config / "config.json", folder / "config.json")
    tensors, files = list(unfold(manifest(formats, name))), {}
    for start in range(0, len(tensors), PER_SHARD):
        header, end, shard = {}, 0, f"model-{start}.safetensors"
        for tensor, kind, shape in tensors[start : start + PER_SHARD]:
            span = [end, end := end + math.prod(shape) * WIDTHS[kind]]
            header[tensor] = {"dtype": kind, "shape": shape, "data_offsets": span}
            files[tensor] = shard
        text = json.dumps(header).encode()
        with (folder / shard).open("wb") as file:
            file.write(struct.pack("<Q", len(text)) + text)
            file.truncate(file.tell() + end)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return folder


def write_gguf(formats, name, path, experts=None):
    """`experts` is a type for the routed experts, in place of those listed."""
    family = "gguf-ds4-flash-q2" if "ds4" in name else "gguf-llamacpp-flash-0731-mxfp4"
    typed = manifest(formats, family)["metadata"] | manifest(formats, name).get("metadata", {})
    metadata = {key: value for key, (_, value) in typed.items() if not isinstance(value, dict)}
    if "v41" in name:
        config = (formats / "configs" / "v41-flash" / "config.json").read_text()
        metadata = {k: v for k, v in metadata.items() if not k.startswith("deepseek4.")}
        metadata |= {"deepseek41.config": config, "general.alignment": 32}
    if "pro" in name:
        config = json.loads((formats / "configs" / "v4-pro" / "config.json").read_bytes())
        metadata |= {f"deepseek4.{key}": config[source] for key, source in PRO_KEYS.items()}
    # The writer has no name for the early fork's private type.
    tensors = [
        gguf_files.Listed(tensor, kind.replace("F8_E4M3_B128", "I8"), shape)
        for tensor, kind, shape in unfold(manifest(formats, name))
    ]
    if experts:
        tensors = [t._replace(type=experts) if "_exps" in t.name else t for t in tensors]
    if "unsloth" in name:
        return gguf_files.write_split(path, metadata, tensors)[0]
    return gguf_files.write(path.with_suffix(".gguf"), metadata, tensors)
