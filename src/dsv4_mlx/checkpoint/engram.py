"""Engram's tables, which stay in the checkpoint's files, and the token classes that index them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import mlx.core as mx
import numpy as np

from ..config import Config
from ..config.v41 import ENGRAM_RUN, Config41, EngramConfig
from ..errors import Error
from ..formats.blocks import GGUF_FORMATS
from ..models.v41.ngrams import MappedPlane, NGrams, RowCoding, head_sizes
from ..text.classes import token_classes
from ..text.tokenizer import parse
from .folder import Folder, cut_short, damaged
from .matching import Groups
from .names import place_of
from .stored import ShapeMismatch, recognise
from .tensors import Tensor, blank

Tables = Sequence[Sequence[Tensor]]
"""For each Engram layer, its codes, scales and any biases, or one tensor whose rows hold all."""

GGUF_KEYS = "deepseek41.engram."
# The hash's constants, under ds4's key and llama.cpp's.
_PRIMES = f"{GGUF_KEYS}primes", "deepseek41.ple.head_vocab_sizes"
_MULTIPLIERS = f"{GGUF_KEYS}multipliers", "deepseek41.ple.layer_multipliers"
_BYTES = ("F8_E4M3", "F8_E8M0", "U8", "I8")
_PLANES = ("weight", "scale", "scales", "biases")


def engram_of(config: Config) -> EngramConfig | None:
    return config.engram if isinstance(config, Config41) else None


def take_tables(groups: Groups, config: Config, label: str) -> Tables:
    """Remove the tables from `groups`, since they are no parameters, and check their shapes."""
    if (engram := engram_of(config)) is None:
        return []
    tables = []
    for layer, rows in zip(engram.layer_ids, engram.num_embeddings, strict=True):
        path = f"layers.{layer}.engram.embed"
        planes = groups.pop(path, {})
        if "weight" not in planes:
            raise Error(
                f"{label} lacks the Engram table {path}, given engram_layer_ids = "
                f"{list(engram.layer_ids)} in its config. Check that every file is there. "
                "mlx-lm's convert and fuse leave the tables out; `dsv4 convert` keeps them."
            )
        tables.append([tensor for plane in _PLANES for tensor in planes.pop(plane, {}).values()])
        others = [tensor for members in planes.values() for tensor in members.values()]
        if others or _coding(tables[-1], rows, engram) is None:
            found = " and ".join(
                f"{t.name} as {t.type} {list(t.shape)}" for t in tables[-1] + others
            )
            raise Error(
                f"{label} has {found}, which is no supported form of {rows:,} rows "
                f"(engram_num_embeddings) of {engram.head_dim} values (engram_head_dim). Use a "
                "checkpoint whose Engram tables are in DeepSeek's FP8, or an MLX or GGUF format."
            )
    head_sizes(engram)
    return tables


def _coding(table: Sequence[Tensor], rows: int, engram: EngramConfig) -> RowCoding | None:
    if any(len(tensor.shape) != 2 or tensor.shape[0] != rows for tensor in table):
        return None
    if len(table) == 1 and table[0].type in _BYTES:
        return RowCoding.released(engram) if table[0].shape[1] == engram.row_bytes else None
    members = {place_of(tensor.name).plane: [tensor] for tensor in table}
    if "scale" in members:
        # Rows are decoded from their own bytes, so each needs its own E8M0 scales.
        (scale,) = members["scale"]
        if scale.type not in _BYTES or scale.shape[1] * ENGRAM_RUN != engram.head_dim:
            return None
        if table[0].type in _BYTES and table[0].shape[1] == engram.head_dim:
            return RowCoding.released(engram)
    try:
        matrix = recognise(members, (rows, engram.head_dim)).read(blank, lambda *_: None)
    except (Error, ShapeMismatch):
        return None
    if table[0].type in GGUF_FORMATS and len(table) == 1:
        return RowCoding(matrix.format, ((mx.uint8, table[0].nbytes // rows),), blocks=True)
    planes = tuple((plane.dtype, plane.nbytes // rows) for plane in matrix.planes)
    unchanged = table[0].type not in GGUF_FORMATS and len(planes) == len(table)
    return RowCoding(matrix.format, planes) if unchanged else None


def open_ngrams(
    folder: Folder, metadata: Mapping[str, Any], config: Config, tables: Tables
) -> NGrams | None:
    """Maps the tables and reads nothing. The classes are worked out when first needed."""
    if (engram := engram_of(config)) is None:
        return None
    planes = [[_mapped(folder, tensor) for tensor in table] for table in tables]
    codings = [coding for t in tables if (coding := _coding(t, t[0].shape[0], engram))]
    if "general.architecture" not in metadata:
        classify = partial(_from_tokenizer, folder, config.vocab_size, engram)
        return NGrams(engram, classify, planes, codings)
    label, classes = folder.label(tables[0][0].file), metadata.get(f"{GGUF_KEYS}token_map")
    classify = partial(_from_gguf, classes, label, config.vocab_size, engram)
    ngrams = NGrams(engram, classify, planes, codings)
    for keys, ours in {_PRIMES: ngrams.primes, _MULTIPLIERS: ngrams.multipliers}.items():
        for key in keys:
            if key in metadata and metadata[key] != ours.ravel().tolist():
                raise damaged(label, f"{key} does not follow from its config")
    return ngrams


def _mapped(folder: Folder, tensor: Tensor) -> MappedPlane:
    rows, width = tensor.shape[0], tensor.nbytes // tensor.shape[0]
    with folder.open(tensor.file) as (file, size):
        if size < tensor.offset + tensor.nbytes:
            raise cut_short(folder.label(tensor.file), size, tensor.offset + tensor.nbytes)
        return MappedPlane(file, tensor.offset, rows, width)


def _from_tokenizer(folder: Folder, vocab_size: int, engram: EngramConfig) -> list[int]:
    label = folder.label("tokenizer.json")
    if folder.size("tokenizer.json") is None:
        raise Error(
            f"{label} is missing, and V4.1 finds its Engram rows by how tokens are spelled. "
            "Copy it from the model's repository."
        )
    classes = token_classes(parse(folder.json("tokenizer.json"), label))
    if (len(classes), len(set(classes))) != (vocab_size, engram.compressed_vocab_size):
        raise Error(
            f"{label} has {len(classes):,} tokens in {len(set(classes)):,} classes, but the config "
            f"has vocab_size = {vocab_size} and engram_compressed_vocab_size = "
            f"{engram.compressed_vocab_size}. Use the tokenizer that came with these weights."
        )
    return classes


def _from_gguf(classes: Any, label: str, vocab_size: int, engram: EngramConfig) -> list[int]:
    count = engram.compressed_vocab_size
    if not (
        isinstance(classes, list)
        and len(classes) == vocab_size
        and np.array_equal(np.unique(classes), np.arange(count))
    ):
        reason = f"{GGUF_KEYS}token_map does not sort {vocab_size:,} tokens into {count:,} classes"
        raise damaged(label, reason)
    return classes
