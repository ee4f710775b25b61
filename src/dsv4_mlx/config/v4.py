"""Model configs, their validation, and the plan that each layer is built from."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import MISSING, asdict, dataclass, fields, replace
from typing import Any, ClassVar, Self, TypeVar

from ..errors import Error

ROPE_DIMS = 64
"""How many trailing values of a row carry the rotary position."""

INDEXED_RATIO = 4
"""Layers of this ratio overlap their groups and pick rows with an indexer."""

RATIOS = (0, INDEXED_RATIO, 128)
ALL_RATIOS = (0, 1, 2, INDEXED_RATIO, 128)
"""Those of V4 and those of V4.1."""

# Settings that change the maths, with the one value that is implemented.
_FIXED = {
    "qk_rope_head_dim": ROPE_DIMS,
    "num_key_value_heads": 1,
    "n_shared_experts": 1,
    "scoring_func": "sqrtsoftplus",
    "norm_topk_prob": True,
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "tie_word_embeddings": False,
}
_LAYER_TYPES = {
    "sliding_attention": 0,
    "compressed_sparse_attention": INDEXED_RATIO,
    "heavily_compressed_attention": 128,
}
_MAX_SIZE = (1 << 31) - 1
"""MLX's limit on one dimension of an array."""
_MULTIPLIED = (
    ("num_attention_heads", "head_dim"),
    ("index_n_heads", "index_head_dim"),
    ("o_lora_rank", "o_groups"),
    ("hidden_size", "hc_mult"),
)
_MAY_BE_ZERO = {"num_hash_layers", "swiglu_limit", "hc_eps"}

T = TypeVar("T")
Rules = dict[str, tuple[bool, str]]
"""By key: whether its value is sound, and what a sound one is."""


@dataclass(frozen=True)
class Yarn:
    factor: float
    original_max_position_embeddings: int
    beta_fast: float = 32.0
    beta_slow: float = 1.0


@dataclass(frozen=True)
class Rope:
    """A table of rotary frequencies."""

    base: float
    yarn: Yarn | None = None


@dataclass(frozen=True)
class LayerPlan:
    """What one layer is made of."""

    ratio: int
    """Tokens per compressed row; 0 for a layer that has only its window."""
    rope: Rope
    hashed: bool
    """Whether the token id, not the router's score, chooses the experts."""
    compresses: bool = False
    """Whether it makes compressed rows. If not, it reads the latest that a layer below made."""
    indexed: bool = False
    """Whether it has an indexer. If not, it reuses the latest top-k over its rows, if any."""
    shortlists: bool = False
    """Whether it also keeps the best blocks of rows, as candidates for the later indexers."""
    decoder: bool = False
    """Whether it is a cross-decoder layer, which prefill skips for all but a prompt's tail."""
    lagged: bool = False
    """Whether each sublayer reads the streams with weights that the one before derived."""
    engram: bool = False

    @property
    def sparse(self) -> bool:
        """Whether it attends to the top-k compressed rows, and not to all."""
        return self.indexed or (self.ratio > 0 and not self.compresses)

    @property
    def pools(self) -> bool:
        """Whether it makes each row of several tokens."""
        return self.compresses and self.ratio > 1

    @property
    def overlaps(self) -> bool:
        """Whether its groups overlap. Its indexer then has a compressor of its own."""
        return self.ratio == INDEXED_RATIO


@dataclass(frozen=True)
class Config:
    """The sizes of a DeepSeek V4 model, named as in its config.json."""

    model_type: ClassVar[str] = "deepseek_v4"
    known_ratios: ClassVar[tuple[int, ...]] = RATIOS

    vocab_size: int
    hidden_size: int
    num_hidden_layers: int
    compress_ratios: tuple[int, ...]
    """One per layer, then one per draft stage."""
    num_attention_heads: int
    head_dim: int
    q_lora_rank: int
    o_groups: int
    o_lora_rank: int
    index_n_heads: int
    index_head_dim: int
    index_topk: int
    n_routed_experts: int
    num_experts_per_tok: int
    moe_intermediate_size: int
    num_hash_layers: int
    routed_scaling_factor: float = 1.5
    swiglu_limit: float = 10.0
    sliding_window: int = 128
    hc_mult: int = 4
    hc_sinkhorn_iters: int = 20
    hc_eps: float = 1e-6
    rms_norm_eps: float = 1e-6
    rope_theta: float = 10000.0
    compress_rope_theta: float = 160000.0
    rope_scaling: Yarn | None = None
    max_position_embeddings: int = 1 << 20
    dspark_block_size: int = 0
    experts_by_layer: tuple[int, ...] = ()
    """Only where pruning left the layers with different numbers of routed experts."""

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Config:
        """Read the contents of a config.json. Keys that do not bear on the maths are ignored."""
        for key, wanted in _FIXED.items():
            if values.get(key, wanted) != wanted:
                raise refusal(key, values[key], f"only {wanted!r} is supported")
        values = _from_transformers(values) | {k: v for k, v in values.items() if v is not None}
        if "rope_scaling" in values:
            values["rope_scaling"] = _read_yarn(values["rope_scaling"])
        return read_record(cls, values)

    def to_dict(self) -> dict[str, Any]:
        """What `from_dict` reads, ready for JSON."""
        values: dict[str, Any] = asdict(self) | {"model_type": self.model_type}
        if self.rope_scaling:
            values["rope_scaling"]["type"] = "yarn"
        return values

    def __post_init__(self) -> None:
        check_numbers(self)
        layers, index_dim, ratios = self.num_hidden_layers, self.index_head_dim, self.known_ratios
        rules = {
            "compress_ratios": (
                len(self.compress_ratios) >= layers
                and all(type(r) is int and r in ratios for r in self.compress_ratios),
                f"it needs one of {ratios} for each of the {layers} layers (num_hidden_layers)",
            ),
            "head_dim": (
                self.head_dim > ROPE_DIMS and self.head_dim % 64 == 0,
                "it must be a multiple of 64, at least 128",
            ),
            "index_head_dim": (
                index_dim >= ROPE_DIMS and index_dim & (index_dim - 1) == 0,
                "it must be a power of two, at least 64",
            ),
            "o_groups": (
                self.num_attention_heads % self.o_groups == 0,
                "it must divide num_attention_heads",
            ),
            "hc_mult": (self.hc_mult <= 64, "it can be at most 64"),
            "num_experts_per_tok": (
                self.num_experts_per_tok <= self.n_routed_experts,
                "it cannot exceed n_routed_experts",
            ),
            "experts_by_layer": (
                len(self.experts_by_layer) in (0, layers)
                and all(
                    type(n) is int and self.num_experts_per_tok <= n <= self.n_routed_experts
                    for n in self.experts_by_layer
                ),
                "it needs a number from num_experts_per_tok to n_routed_experts for each layer",
            ),
        }
        enforce(self, rules)
        for key, other in _MULTIPLIED:
            if getattr(self, key) * getattr(self, other) > _MAX_SIZE // 2:
                raise refusal(key, getattr(self, key), f"its product with {other} is too large")

    def of_layer(self, index: int) -> Self:
        """The sizes that layer `index` is built with."""
        if not self.experts_by_layer:
            return self
        return replace(self, n_routed_experts=self.experts_by_layer[index], experts_by_layer=())

    def plan(self, index: int) -> LayerPlan:
        """The plan of layer `index`. Draft stages are numbered on from the last layer."""
        ratio = self.compress_ratios[index]
        rope = Rope(self.compress_rope_theta, self.rope_scaling) if ratio else Rope(self.rope_theta)
        hashed = index < self.num_hash_layers
        return LayerPlan(ratio, rope, hashed, ratio > 0, indexed=ratio == INDEXED_RATIO)

    @property
    def plans(self) -> list[LayerPlan]:
        return [self.plan(index) for index in range(self.num_hidden_layers)]


def _from_transformers(values: Mapping[str, Any]) -> dict[str, Any]:
    """The release's keys, from those that transformers saves in their place."""
    found: dict[str, Any] = {}
    if isinstance(kinds := values.get("layer_types"), list):
        rates = values.get("compress_rates")
        ratios = _LAYER_TYPES | (rates if isinstance(rates, dict) else {})
        if not all(isinstance(kind, str) and kind in ratios for kind in kinds):
            raise refusal("layer_types", kinds, f"only {', '.join(_LAYER_TYPES)} are known")
        found["compress_ratios"] = [ratios[kind] for kind in kinds]
    if isinstance(kinds := values.get("mlp_layer_types"), list):
        hashed = found["num_hash_layers"] = kinds.count("hash_moe")
        if kinds != ["hash_moe"] * hashed + ["moe"] * (len(kinds) - hashed):
            raise refusal("mlp_layer_types", kinds, "it must list hash_moe layers, then moe layers")
    if isinstance(rope := values.get("rope_parameters"), dict):
        rope = rope.get("compress", rope)
        if not isinstance(rope, dict) or rope.get("rope_type", rope.get("type")) != "default":
            found["rope_scaling"] = rope
    return found


def _read_yarn(scaling: Any) -> Yarn:
    if not isinstance(scaling, Mapping) or scaling.get("type", scaling.get("rope_type")) != "yarn":
        raise refusal("rope_scaling", scaling, "only YaRN is supported")
    try:
        yarn = Yarn(**{f.name: scaling[f.name] for f in fields(Yarn) if f.name in scaling})
    except TypeError:
        rule = "it needs factor and original_max_position_embeddings"
        raise refusal("rope_scaling", scaling, rule) from None
    check_numbers(yarn)
    return yarn


def read_record(kind: type[T], values: Mapping[str, Any], prefix: str = "") -> T:
    """A dataclass from the keys that are its fields' names after `prefix`."""
    known: dict[str, Any] = {}
    missing = []
    for field in fields(kind):  # type: ignore[arg-type]
        value = values.get(prefix + field.name)
        if value is None:
            missing += [prefix + field.name] * (field.default is MISSING)
        elif not str(field.type).startswith("tuple"):
            known[field.name] = value
        elif isinstance(value, list | tuple):
            known[field.name] = tuple(value)
        else:
            raise refusal(prefix + field.name, value, "it must be a list")
    if missing:
        raise Error(
            f"The config lacks {', '.join(missing)}. "
            "Use the config.json that came with a DeepSeek V4 checkpoint."
        )
    return kind(**known)


def check_numbers(record: Any, prefix: str = "") -> None:
    for field in fields(record):
        kinds = {"int": (int,), "float": (int, float)}.get(str(field.type))
        if kinds is None:
            continue
        key, value = prefix + field.name, getattr(record, field.name)
        if type(value) not in kinds or not 0 <= value < math.inf:
            raise refusal(key, value, f"it must be a positive {field.type}")
        if field.type == "int" and value > _MAX_SIZE:
            raise refusal(key, value, "it is too large")
        if value == 0 and key not in _MAY_BE_ZERO and field.default != 0 and key[-3:] != "_id":
            raise refusal(key, value, "it cannot be zero")


def enforce(record: Any, rules: Rules, prefix: str = "") -> None:
    for key, (holds, rule) in rules.items():
        if not holds:
            raise refusal(prefix + key, getattr(record, key), rule)


def refusal(key: str, value: object, rule: str) -> Error:
    return Error(
        f"The config has {key} = {value!r:.400}, but {rule}. "
        "Check that the config belongs to a DeepSeek V4 checkpoint."
    )
