"""The config of DeepSeek V4.1: layers that share rows, Engram and the vision tower."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, ClassVar

from .v4 import Config, LayerPlan, check_numbers, enforce, read_record, refusal

ENGRAM_RUN = 32
"""How many values of an Engram row share a scale."""


@dataclass(frozen=True)
class EngramConfig:
    """The keys of config.json that start with `engram_`."""

    layer_ids: tuple[int, ...]
    """Engram runs ahead of each of these layers."""
    num_embeddings: tuple[int, ...]
    """The rows of each layer's table."""
    max_ngram_size: int
    vocab_size: int
    """Each head has a prime number of rows, at least this many."""
    n_heads: int
    head_dim: int
    compressed_vocab_size: int
    """How many classes the tokens fall into."""
    pad_token_id: int = 2

    def __post_init__(self) -> None:
        check_numbers(self, "engram_")
        rows = self.num_embeddings
        rules = {
            "num_embeddings": (
                len(rows) == len(self.layer_ids) and all(type(n) is int and n > 0 for n in rows),
                "it needs a number of rows for each of engram_layer_ids",
            ),
            "max_ngram_size": (2 <= self.max_ngram_size <= 16, "it must be from 2 to 16"),
            "n_heads": (self.n_heads <= 256, "it can be at most 256"),
            "head_dim": (self.head_dim % ENGRAM_RUN == 0, f"it must be a multiple of {ENGRAM_RUN}"),
        }
        enforce(self, rules, "engram_")

    @property
    def lookups(self) -> int:
        """The rows that a token reads from each table."""
        return (self.max_ngram_size - 1) * self.n_heads

    @property
    def row_bytes(self) -> int:
        """A row is its FP8 codes, then its scales."""
        return self.head_dim + self.head_dim // ENGRAM_RUN


@dataclass(frozen=True)
class VisionConfig:
    """The `vision_config` of config.json."""

    num_hidden_layers: int
    hidden_size: int
    num_attention_heads: int
    intermediate_size: int
    patch_size: int = 14
    rope_theta: float = 10000.0
    downsample_ratio: int = 3
    """A token stands for a square of this many patches a side."""
    max_image_tokens: int = 1024
    min_pixels: int = 295936
    max_wh_ratio: float = 0
    """Wider images are squeezed to this; 0 for no limit."""

    def __post_init__(self) -> None:
        check_numbers(self, "vision_config.")
        rules = {
            "hidden_size": (
                self.hidden_size % (4 * self.num_attention_heads) == 0,
                "it must be a multiple of four times num_attention_heads",
            ),
            "max_image_tokens": (self.max_image_tokens >= 4, "the smallest image takes 4"),
        }
        enforce(self, rules, "vision_config.")


@dataclass(frozen=True, kw_only=True)
class Config41(Config):
    """The sizes of a DeepSeek V4.1 model, named as in the `text_config` of its config.json."""

    model_type: ClassVar[str] = "deepseek_v41"
    known_ratios: ClassVar[tuple[int, ...]] = (0, 1, 2)

    kv_source_layer_ids: tuple[int, ...]
    """The layers that make compressed rows and index keys."""
    index_source_layer_ids: tuple[int, ...]
    """The layers that pick rows."""
    candidate_source_layer_id: int | None = None
    candidate_topk_blocks: int = 0
    candidate_block_size: int = 0
    image_token_id: int | None = None
    dspark_noise_token_id: int = 0
    dspark_target_layer_ids: tuple[int, ...] = ()
    dspark_markov_rank: int = 0
    dspark_n_routed_experts: int = 0
    dspark_num_experts_per_tok: int = 0
    engram: EngramConfig | None = None
    vision: VisionConfig | None = None
    num_hash_layers: int = 0
    rms_norm_eps: float = 1e-20

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Config:
        text, vision = (_section(values, key) for key in ("text_config", "vision_config"))
        flat = {**values, **text, "engram": None, "vision": None}
        if flat.get("engram_layer_ids"):
            flat["engram"] = read_record(EngramConfig, flat, "engram_")
        if vision and vision.get("num_hidden_layers") != 0:
            named = {f"vision_config.{key}": value for key, value in vision.items()}
            flat["vision"] = read_record(VisionConfig, named, "vision_config.")
        if flat.get("candidate_source_layer_id") == -1:
            del flat["candidate_source_layer_id"]
        return super().from_dict(flat)

    def to_dict(self) -> dict[str, Any]:
        values = super().to_dict()
        engram, vision = values.pop("engram") or {}, values.pop("vision")
        values |= {f"engram_{key}": value for key, value in engram.items()}
        return values | {"vision_config": vision} if vision else values

    def __post_init__(self) -> None:
        super().__post_init__()
        layers, ratios = self.num_hidden_layers, self.compress_ratios
        rows, picks = self.kv_source_layer_ids, self.index_source_layer_ids
        for key in ("kv_source_layer_ids", "index_source_layer_ids"):
            ids = getattr(self, key)
            if not ids or not _ascending(ids, layers) or not all(ratios[n] for n in ids):
                raise refusal(key, ids, "it must list, in order, layers whose ratio is not 0")
        for layer, ratio in enumerate(ratios[:layers]):
            if ratio and [ratios[n] for n in rows if n <= layer][-1:] != [ratio]:
                rule = f"the latest of them at layer {layer} must have its ratio, {ratio}"
                raise refusal("kv_source_layer_ids", rows, rule)
        source, image = self.candidate_source_layer_id, self.image_token_id
        shortlist = "candidate_source_layer_id needs it"
        rules = {
            "num_hash_layers": (not self.num_hash_layers, "V4.1 routes no layer by token id"),
            "compress_ratios": (not any(ratios[layers:]), "a draft layer's ratio must be 0"),
            "index_source_layer_ids": (
                set(rows) <= set(picks),
                "it must include every one of kv_source_layer_ids",
            ),
            "candidate_source_layer_id": (
                source is None or (type(source) is int and source == rows[-1]),
                "it must be the last of kv_source_layer_ids",
            ),
            "candidate_topk_blocks": (source is None or self.candidate_topk_blocks > 0, shortlist),
            "candidate_block_size": (source is None or self.candidate_block_size > 0, shortlist),
            "image_token_id": (
                self.vision is None or _ascending((image,), self.vocab_size),
                "vision_config needs it to be an id below vocab_size",
            ),
            "dspark_target_layer_ids": (
                _ascending(self.dspark_target_layer_ids, layers),
                "it must list layers in order",
            ),
        }
        enforce(self, rules)
        if self.engram is not None:
            rules = {
                "layer_ids": (
                    _ascending(self.engram.layer_ids, layers),
                    "it must list layers in order",
                ),
                "pad_token_id": (
                    self.engram.pad_token_id < self.vocab_size,
                    "it must be below vocab_size",
                ),
            }
            enforce(self.engram, rules, "engram_")

    @property
    def exits_early(self) -> bool:
        """Early exit replays the decoder without the tokens' Engram rows, so it must need none."""
        return self.engram is None or self.engram.layer_ids[-1] <= self.kv_source_layer_ids[-1]

    def plan(self, index: int) -> LayerPlan:
        return replace(
            super().plan(index),
            compresses=index in self.kv_source_layer_ids,
            indexed=index in self.index_source_layer_ids,
            shortlists=index == self.candidate_source_layer_id,
            decoder=self.exits_early
            and self.kv_source_layer_ids[-1] <= index < self.num_hidden_layers,
            lagged=True,
            engram=self.engram is not None and index in self.engram.layer_ids,
        )


def _section(values: Mapping[str, Any], key: str) -> Mapping[str, Any]:
    section = values.get(key) or {}
    if not isinstance(section, Mapping):
        raise refusal(key, section, "it must be a JSON object")
    return section


def _ascending(numbers: tuple[Any, ...], limit: int) -> bool:
    """Whether they are distinct integers from 0 up to `limit`, in order."""
    whole = all(type(n) is int for n in numbers)
    return whole and all(a < b for a, b in pairwise((-1, *numbers, limit)))
