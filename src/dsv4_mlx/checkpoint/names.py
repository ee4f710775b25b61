"""Maps the tensor names of DeepSeek, transformers, MLX and GGUF to `Model`'s parameter paths."""

from __future__ import annotations

import re
from functools import lru_cache
from typing import NamedTuple

FUSED = "gate_up_proj"
"""transformers keeps each expert's w1 and w3 in one matrix of this name."""

GAINS = "gains"
"""llama.cpp keeps only the product of Engram's q_weight and k_weight, which gets this name."""

VISION = ("vision.", "aligner.", "image_")
"""The path prefixes of a vision tower's parameters."""

_GGUF = {
    "token_embd": "embed",
    "output_norm": "norm",
    "output": "head",
    **{f"output_hc_{part}": f"hc_head_{part}" for part in ("fn", "base", "scale")},
    "attn_q_a": "attn.wq_a",
    "attn_q_a_norm": "attn.q_norm",
    "attn_q_b": "attn.wq_b",
    "attn_kv": "attn.wkv",
    "attn_kv_a_norm": "attn.kv_norm",
    "attn_output_a": "attn.wo_a",
    "attn_output_b": "attn.wo_b",
    "attn_sinks": "attn.attn_sink",
    **{
        f"{theirs}_compressor_{part}": f"{ours}.compressor.{name}"
        for theirs, ours in {"attn": "attn", "indexer": "attn.indexer"}.items()
        for part, name in {"kv": "wkv", "gate": "wgate", "ape": "ape", "norm": "norm"}.items()
    },
    "indexer.attn_q_b": "attn.indexer.wq_b",
    "indexer.proj": "attn.indexer.weights_proj",
    "indexer.attn_k": "attn.indexer.wk",
    "indexer.k_norm": "attn.indexer.k_norm",
    "engram_embd": "engram.embed",
    "engram_kv": "engram.wkv",
    "engram_q_norm": "engram.q_weight",
    "engram_k_norm": "engram.k_weight",
    "engram_gate": f"engram.{GAINS}",
    "exp_probs_b_vl.bias": "ffn.gate.bias_vl",
    "ffn_gate_inp": "ffn.gate",
    "exp_probs_b.bias": "ffn.gate.bias",
    "ffn_gate_tid2eid": "ffn.gate.tid2eid",
    **{
        f"ffn_{part}_{theirs}": f"ffn.{ours}.{name}"
        for theirs, ours in {"exps": "experts", "shexp": "shared_experts"}.items()
        for part, name in {"gate": "w1", "up": "w3", "down": "w2"}.items()
    },
}

# Applied in order, to whole dotted components. Conversions mix the release's, transformers' and
# mlx-community's spellings freely, so no rule depends on which layout a file claims to have.
_RULES = [
    (re.compile(rf"(?<![^.])(?:{pattern})(?![^.])"), replacement)
    for pattern, replacement in {
        "embed_tokens": "embed",
        "lm_head": "head",
        "self_attn": "attn",
        "mlp": "ffn",
        "input_layernorm": "attn_norm",
        "post_attention_layernorm": "ffn_norm",
        r"(attn|ffn)_hc": r"hc_\1",
        r"hc_(attn|ffn|head)(?:_|\.hc_)(fn|base|scale)": r"hc_\1.\2",
        r"compressor\.indexer\.(kv_proj|gate_proj|position_bias|kv_norm)": r"indexer.compressor.\1",
        r"compressor\.indexer(?:\.scorer)?": "indexer",
        r"compressor\.gate_proj": "compressor.wgate",
        r"compressor\.kv_norm": "compressor.norm",
        "position_bias": "ape",
        "q_a_proj": "wq_a",
        "q_a_norm": "q_norm",
        "q_b_proj": "wq_b",
        "kv_proj": "wkv",
        "o_a_proj": "wo_a",
        "o_b_proj": "wo_b",
        "sinks": "attn_sink",
        "e_score_correction_bias": "bias",
        r"markov_head\.embed": "markov_head.markov_w1",
        r"markov_head\.head": "markov_head.markov_w2",
        "switch_mlp": "experts",
        "gate_proj": "w1",
        "up_proj": "w3",
        "down_proj": "w2",
    }.items()
]
# mlx-vlm and oMLX put the text model under `language_model.`, and oMLX its MTP under `block.`.
# A drafter in a folder of its own has `dspark.0.`, or `mtp.` with no number.
_BLOCK = re.compile(
    r"(?:(?:language_)?model\.)*"
    r"(?:(layers|blk|mtp|dspark)\.(?:([0-9]{1,6})\.|(?<=mtp\.))(?:block\.)?)?(.*)",
    re.DOTALL,
)
_MEMBER = re.compile(r"(?<=experts)\.([0-9]{1,6})(?=\.)|(?<=wo_a)\.([0-9]{1,6})(?=\.)")
_PLANE = re.compile(
    r"\.(weight|scales|biases|weight_scale|weight_scale_2|input_scale|global_scale)$"
    r"|(?:\.weight)?[._]scale_inv$|\.scale$"
)


class Place(NamedTuple):
    """Where a stored tensor belongs in the model."""

    path: str
    """Of the module that owns a `weight`, or else of the parameter itself."""
    plane: str
    """`weight`; MLX's `scales` or `biases`; `scale`, DeepSeek's per-tile FP8 or FP4 scale; or one
    of NVFP4's scales, by its own name."""
    member: int | None
    """The index of the expert or output group, in files that give each its own tensor."""


def place_of(name: str) -> Place:
    match = _BLOCK.fullmatch(name)
    assert match is not None
    kind, number, rest = match.groups()
    prefix = f"{'mtp' if kind in ('mtp', 'dspark') else 'layers'}.{number or 0}." if kind else ""
    member = _MEMBER.search(rest)
    if member is not None:
        rest = rest[: member.start()] + rest[member.end() :]
    path, plane = _rename(rest)
    return Place(prefix + path, plane, member and int(member[1] or member[2]))


def gguf_name(path: str) -> str:
    """The name that a GGUF gives to a parameter of the trunk."""
    number, own = re.findall(r"^(?:layers\.(\d+)\.)?(.*)", path)[0]
    name = next((name for name in _GGUF if _rename(name)[0] == own), own.replace(".", "_"))
    name = name if name.endswith(".bias") else f"{name}.weight"
    return f"blk.{number}.{name}" if number else name


def is_extra(name: str) -> bool:
    """Whether a tensor is a drafter's or a vision tower's, which the text model runs without."""
    return place_of(name).path.startswith(("mtp.", *VISION))


@lru_cache(maxsize=1024)
def _rename(name: str) -> tuple[str, str]:
    plane = "weight"
    match = _PLANE.search(name)
    # A Hyper-Connection's `scale` is a parameter, not the scale of a matrix.
    if match is not None and not (match[0] == ".scale" and "hc" in name):
        name, plane = name[: match.start()], match[1] or "scale"
    if name.startswith(VISION):
        return name.replace(".ffn.", ".mlp."), plane
    name = _GGUF.get(name, name)
    for pattern, replacement in _RULES:
        name = pattern.sub(replacement, name)
    return name, plane
