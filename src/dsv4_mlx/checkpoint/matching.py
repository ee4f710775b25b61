"""Pairs a checkpoint's tensors with a model's parameters (its `Slot`s).

A missing, unexpected or misshapen tensor is refused with its name and the config keys behind it.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass

import mlx.core as mx

from ..config import Config
from ..config.v41 import Config41
from ..errors import Error
from ..formats.matrix import Affine, Matrix
from .dense_bits import rounded
from .names import FUSED, GAINS, place_of
from .slots import Slot
from .stored import Members, Ones, Require, ShapeMismatch, Stored, recognise
from .tensors import Reader, Tensor, blank

Groups = dict[str, dict[str, dict[int | None, Tensor]]]
"""Tensors by parameter path, then plane (`weight`, `scales`...), then index in a stack or None."""

_JOINT = {"w1": FUSED, "w3": FUSED, "q_weight": GAINS, "k_weight": GAINS}

# The first pattern that a path matches gives the config keys that decide its shape.
_SHAPE_KEYS = {
    r"^(embed|head)$": "vocab_size hidden_size",
    r"^vision|^aligner|^image_": "vision hidden_size",
    r"engram": "engram hc_mult hidden_size",
    r"hc_": "hc_mult hidden_size",
    r"indexer\.compressor": "index_head_dim hidden_size",
    r"indexer\.(wk|k_norm)": "index_head_dim head_dim",
    r"indexer": "index_n_heads index_head_dim q_lora_rank hidden_size",
    r"compressor": "compress_ratios head_dim hidden_size",
    r"wq_a|q_norm": "q_lora_rank hidden_size",
    r"wq_b|attn_sink": "num_attention_heads head_dim q_lora_rank",
    r"wkv|kv_norm": "head_dim hidden_size",
    r"wo_[ab]": "o_groups o_lora_rank num_attention_heads hidden_size",
    r"tid2eid": "vocab_size num_experts_per_tok",
    r"shared_experts": "moe_intermediate_size hidden_size",
    r"experts": "n_routed_experts moe_intermediate_size hidden_size",
    r"gate": "n_routed_experts hidden_size",
    r"": "hidden_size",
}


@dataclass(frozen=True)
class Entry:
    """One parameter of the model, and the stored tensors that it is loaded from."""

    slot: Slot
    stored: Stored
    config: Config
    half: int | None = None
    """If w1 and w3 are stored as one `gate_up_proj`, which half of its rows this is."""
    rounding: Affine | None = None
    """The format that `dense_bits` gives it."""

    def read(self, read: Reader, require: Require) -> Matrix:
        matrix = self.stored.read(read, require)
        if self.half is not None:
            halves = (mx.split(plane, 2, axis=-2)[self.half] for plane in matrix.planes)
            matrix = Matrix(matrix.format, tuple(map(mx.contiguous, halves)))
        if self.slot.key == "tid2eid":
            (table,), count = matrix.planes, self.config.n_routed_experts
            require(
                ((table >= 0) & (table < count)).all(),
                f"{self.stored.name} routes tokens to experts outside 0 to {count - 1} "
                "(n_routed_experts). The file is damaged, or its experts were pruned wrongly: "
                "download it again.",
            )
        return rounded(matrix, self.rounding) if self.rounding else self.slot.settle(matrix)

    def outline(self) -> Matrix:
        """What `read` would give, as lazy zeros: its format, shapes and dtypes without any I/O."""
        return self.read(blank, lambda *_: None)


def group(tensors: Iterable[Tensor]) -> Groups:
    groups: Groups = {}
    for tensor in tensors:
        path, plane, member = place_of(tensor.name)
        members = groups.setdefault(path, {}).setdefault(plane, {})
        if (other := members.setdefault(member, tensor)) is not tensor:
            raise Error(
                f"{other.name} in {other.file} and {tensor.name} in {tensor.file} are the same "
                "parameter. Keep the files of only one checkpoint in the folder."
            )
    return groups


def has_mtp(groups: Groups) -> bool:
    """Whether the tensors include a multi-token prediction (MTP) head.

    The config cannot tell: conversions drop the head but keep its config key, and checkpoints with
    the DSpark drafter set the same key.
    """
    return "mtp.0.e_proj" in groups


def has_dspark(groups: Groups) -> bool:
    return "mtp.0.main_proj" in groups


def match(groups: Groups, slots: list[Slot], config: Config) -> list[Entry]:
    """One entry per slot. The only unused tensors allowed are a drafter's that is not loaded."""
    sources = {slot.path: _source(slot.path, groups) for slot in slots}
    missing = [path for path, source in sources.items() if "weight" not in groups.get(source, {})]
    used = set(sources.values())
    drafts = tuple({".".join(path.split(".")[:2]) + "." for path in used if path[:4] == "mtp."})
    extra = [p for p in groups if p not in used and (p[:4] != "mtp." or p.startswith(drafts))]
    if missing or extra:
        raise _mismatch_error(missing, extra, groups, config)
    return [_entry(slot, sources[slot.path], groups, config) for slot in slots]


def members_of(planes: dict[str, dict[int | None, Tensor]], count: int) -> Members:
    """Each plane's tensors in order, given that a stack has `count` matrices."""
    first = next(iter(planes["weight"].values()))
    wanted: list[int | None] = [None] if None in planes["weight"] else [*range(count)]
    for members in planes.values():
        sample = next(iter(members.values()))
        if set(members) != set(wanted):
            odd = min(set(members) ^ set(wanted), key=lambda n: -1 if n is None else n)
            key = "o_groups" if "wo_a" in first.name else "n_routed_experts"
            number = "" if odd is None else f".{odd}"
            name = re.sub(r"(experts|wo_a)(\.\d+)?", rf"\g<1>{number}", sample.name)
            raise Error(
                f"The config has {key} = {count}, but the checkpoint "
                f"{'also has' if odd in members else 'lacks'} {name}. "
                "Use the config that came with these weights, and check that no file is missing."
            )
        for tensor in members.values():
            if (tensor.type, tensor.shape) != (sample.type, sample.shape):
                raise Error(
                    f"{tensor.name} is {tensor.type} {list(tensor.shape)}, but {sample.name} is "
                    f"{sample.type} {list(sample.shape)}. Use a checkpoint whose experts are "
                    "alike within each layer."
                )
    return {plane: [members[n] for n in wanted] for plane, members in planes.items()}


def _source(path: str, groups: Groups) -> str:
    """The path of the tensors that fill a slot. Some writers store two parameters as one."""
    owner, _, key = path.rpartition(".")
    joint = f"{owner}.{_JOINT.get(key, key)}"
    return joint if path not in groups and joint in groups else path


def _entry(slot: Slot, source: str, groups: Groups, config: Config) -> Entry:
    shape, half = slot.shape, None
    if config.experts_by_layer and slot.path.startswith("layers."):
        config = config.of_layer(int(slot.path.split(".")[1]))
    if source.endswith(FUSED):
        shape, half = (*shape[:-2], 2 * shape[-2], shape[-1]), int(slot.key == "w3")
    try:
        stored = recognise(members_of(groups[source], shape[0]), shape)
    except ShapeMismatch as mismatch:
        tensor = mismatch.tensor
        keys = next(keys for part, keys in _SHAPE_KEYS.items() if re.search(part, slot.path))
        raise Error(
            f"{tensor.name} is {tensor.type} of shape {list(tensor.shape)}, which does not fit "
            f"the {list(shape)} values that the config implies "
            f"({_settings(config, keys.split(), slot.path)}). "
            "Use the config that came with these weights."
        ) from None
    kind = stored.members["weight"][0].type
    if (kind in ("I32", "I64")) != (slot.key == "tid2eid"):
        wanted = "integers" if slot.key == "tid2eid" else "real numbers"
        raise Error(
            f"{stored.name} has type {kind}, but must hold {wanted}. "
            "Convert the checkpoint again, leaving that tensor's type alone."
        )
    if source.endswith(GAINS) and slot.key == "k_weight":
        stored = Ones(stored.members, shape, stored.format)
    return Entry(slot, stored, config, half)


def _mismatch_error(missing: list[str], extra: list[str], groups: Groups, config: Config) -> Error:
    found = [next(iter(next(iter(groups[p].values())).values())).name for p in extra]
    lists = {"lacks": missing, "has the unexpected": found}
    faults = " and ".join(f"{verb} {_first_few(names)}" for verb, names in lists.items() if names)
    # Blame a main layer before a drafter's: a wrong layer count also gives the drafter the wrong
    # compress ratio, which is only a symptom.
    path = min(missing + extra, key=lambda path: path.startswith("mtp."))
    layer = re.match(r"layers\.(\d+)\.", path)
    keys = []
    if layer and (
        int(layer[1]) >= config.num_hidden_layers or f"{layer[0]}attn_norm" not in groups
    ):
        keys = ["num_hidden_layers"]
    elif layer and re.search(r"compressor|indexer", path):
        keys = ["compress_ratios"]
        if isinstance(config, Config41):
            keys += ["kv_source_layer_ids", "index_source_layer_ids"]
    elif layer and re.search(r"gate\.(tid2eid|bias)$", path):
        keys = ["num_hash_layers"]
    if not missing and not keys:
        return Error(
            f"The checkpoint {faults}, so its layout is not one that this version reads. "
            "`dsv4 models` lists checkpoints that it does."
        )
    return Error(
        f"The checkpoint {faults}"
        + (f", given {_settings(config, keys, path)} in its config. " if keys else ". ")
        + "Check that every file is there, and that the config came with these weights."
    )


def _settings(config: Config, keys: list[str], path: str) -> str:
    def setting(key: str) -> str:
        if key != "compress_ratios":
            return f"{key} = {getattr(config, key)}"
        kind, number = path.split(".")[:2]
        index = int(number) + (config.num_hidden_layers if kind == "mtp" else 0)
        return f"{key}[{index}] = {config.compress_ratios[index]}"

    in_block = re.match(r"(layers|mtp)\.\d", path)
    return ", ".join(setting(key) for key in keys if in_block or key != "compress_ratios")


def _first_few(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
