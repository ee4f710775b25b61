"""Float32 weights -> a folder in DeepSeek's release layout."""

import json
import re
import shutil
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
from corpus import BOS, EOS
from network import CONFIG, FORMATS, TILE, from_runs, storage_of, to_runs

SHARDS = 2
README = """\
# The dsv4-mlx demo model

A toy with DeepSeek V4's architecture and file layout, and none of DeepSeek's weights. It has
{parameters:.1f} million parameters and its own tokenizer of {vocabulary:,} tokens. It imitates old
novels, period attitudes included, and knows no facts. In chat it answers with a line of dialogue.

`examples/train_demo` trained it from scratch, on {tokens:,} tokens in {seconds:.0f} seconds. Of the
checkpoints of that run, this one had the lowest loss on the held-out text, the middle 2% of each
book's paragraphs: {heldout_loss:.2f} nats a token.

## Training text

All ten books were published before 1915 by authors who died before 1937, and are in the public
domain. The transcriptions are by Project Gutenberg's volunteers.

| Author | Books | Taken from |
|---|---|---|
| Jane Austen | Sense and Sensibility, Pride and Prejudice, Mansfield Park, Emma, \
Northanger Abbey, Persuasion | Julia Silge's R package `janeaustenr` 1.0.0 (MIT licence) |
| Maria Edgeworth | The Parent's Assistant | NLTK's `gutenberg` corpus (listed as public domain) |
| G. K. Chesterton | The Man Who Was Thursday, The Ball and the Cross, The Wisdom of Father Brown \
| NLTK's `gutenberg` corpus |
"""


class Tensor(NamedTuple):
    name: str
    dtype: str
    data: np.ndarray


def released(name: str, weight: mx.array) -> Iterator[Tensor]:
    """The tensors that one of the model's parameters becomes."""
    storage, name = storage_of(name), re.sub(r"(hc_[a-z]+)\.", r"\1_", name)
    if storage == "fp4":
        for number, matrix in enumerate(weight):
            yield from _quantised(name.replace("experts.", f"experts.{number}."), matrix, storage)
    elif storage == "fp8":
        yield from _quantised(name, weight.flatten(0, -2), storage)
    elif storage == "BF16":
        yield Tensor(name, storage, np.array(weight.astype(mx.bfloat16).view(mx.uint16)))
    else:
        yield Tensor(name, storage, np.array(weight).astype("<i8" if storage == "I64" else "<f4"))


def _quantised(name: str, matrix: mx.array, storage: str) -> Iterator[Tensor]:
    codes, scales = FORMATS[storage].encode(to_runs(matrix, storage))
    codes, rows = np.array(from_runs(codes, storage, matrix.shape)), matrix.shape[0]
    if storage == "fp8":
        yield Tensor(name, "F8_E4M3", codes)
    else:
        yield Tensor(name, "I8", codes[:, 0::2] | (codes[:, 1::2] << 4))
    scales = np.array(scales).reshape(rows // TILE if storage == "fp8" else rows, -1)
    yield Tensor(name.removesuffix("weight") + "scale", "F8_E8M0", scales)


def write_shard(path: Path, tensors: list[Tensor]) -> None:
    """MLX cannot save FP8 types. Writing the widest elements first keeps all tensors aligned."""
    tensors = sorted(tensors, key=lambda tensor: -tensor.data.itemsize)
    header, offset = {}, 0
    for name, dtype, data in tensors:
        span = [offset, offset + data.nbytes]
        header[name] = {"dtype": dtype, "shape": data.shape, "data_offsets": span}
        offset += data.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    body = b"".join(tensor.data.tobytes() for tensor in tensors)
    path.write_bytes(struct.pack("<Q", len(text)) + text + body)


def export(data: Path, run: Path, folder: Path) -> None:
    """Quantise a run's weights and write the model folder."""
    record = json.loads((run / "record.json").read_text())
    weights = {}
    for path in run.glob("weights-*.safetensors"):
        weights |= mx.load(str(path))
    folder.mkdir(parents=True, exist_ok=True)

    def write(name: str, content: Any) -> None:
        text = json.dumps(content, indent=2, ensure_ascii=False)
        (folder / name).write_text(text + "\n", encoding="utf-8")

    names, files, total = sorted(weights), {}, 0
    for n in range(SHARDS):
        part = names[n * len(names) // SHARDS : (n + 1) * len(names) // SHARDS]
        tensors = [tensor for name in part for tensor in released(name, weights[name])]
        file = f"model-{n + 1:05d}-of-{SHARDS:05d}.safetensors"
        write_shard(folder / file, tensors)
        files |= {tensor.name: file for tensor in tensors}
        total += sum(tensor.data.nbytes for tensor in tensors)
    write("model.safetensors.index.json", {"metadata": {"total_size": total}, "weight_map": files})
    write("config.json", CONFIG)
    ids = {key: CONFIG[key] for key in ("bos_token_id", "eos_token_id")}
    write("generation_config.json", ids | {"do_sample": True, "temperature": 1.0, "top_p": 1.0})
    write(
        "tokenizer_config.json",
        {
            "add_bos_token": False,
            "add_eos_token": False,
            "bos_token": BOS,
            "eos_token": EOS,
            "pad_token": EOS,
            "unk_token": None,
            "clean_up_tokenization_spaces": False,
            "model_max_length": CONFIG["max_position_embeddings"],
            "tokenizer_class": "PreTrainedTokenizerFast",
        },
    )
    shutil.copyfile(data / "tokenizer.json", folder / "tokenizer.json")
    parameters = sum(weight.size for weight in weights.values()) / 1e6
    readme = README.format(parameters=parameters, vocabulary=CONFIG["vocab_size"], **record)
    (folder / "README.md").write_text(readme, encoding="utf-8")
    print(f"{folder}: {sum(path.stat().st_size for path in folder.iterdir()):,} bytes")
