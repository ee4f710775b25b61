"""Every choice that differs by device, in one table. Any table runs on any GPU.

No entry changes a result beyond rounding. `DSV4_TUNING=metal` on an NVIDIA GPU therefore launches
just what a Mac would, which is how that path is tested and timed. `dsv4 tune` times
the `CANDIDATES` on the user's own GPU, and saves a table for it.
"""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any

from ..errors import Error

VARIABLE = "DSV4_TUNING"
NEVER = 1 << 30
"""As a threshold, more tokens than any pass has."""


@dataclass(frozen=True)
class Tuning:
    """Tile sizes are for bfloat16. Kernels halve the larger ones for float32."""

    cores: int
    """Of the largest GPU of this kind. Small launches are split until they fill this many."""

    # Products with weight matrices.
    matvec_tokens: int
    """Up to this many tokens take the decode kernels; at most 16 where `mlx_matmuls` applies."""
    tiled_from: int
    """From this many tokens on, a matrix-vector product runs on matrix tiles."""
    tiled_experts: bool
    """Whether a routed expert's product with one token runs on matrix tiles, or in floats."""
    untiled_rows: tuple[int, ...]
    """The rows that a threadgroup may take without tiles: the first that fills the cores twice."""
    paired_tiles_columns: int
    """Up to this many columns, a threadgroup takes two tiles of rows, which share a read of x."""
    matmul_simds: int
    """At prefill, the SIMD groups in a threadgroup. Each takes 32 rows."""
    matmul_prefetch: bool
    """Whether prefill loads weights and tokens a step ahead, which takes more registers."""
    matmul_tokens: int
    """At prefill, how many tokens share one decoding of the weights."""
    slab_pairs_from: int
    """From this many (token, expert) pairs on, experts are dequantised for MLX's dense matmul."""
    mlx_matmuls: bool
    """Whether longer passes use MLX's own matmuls, for the formats that it knows."""
    dequantize_from: int
    """From this many tokens on, a matrix is dequantised once for MLX's dense matmul."""
    sort_pairs_from: int
    """From this many (token, expert) pairs on, they are sorted for MLX's expert matmul."""

    # Attention and Hyper-Connections.
    attention_heads: int
    """At prefill, how many heads share one pass over the KV rows."""
    attention_transposes: bool
    """Whether values are the decoded keys, transposed by shuffles, or are decoded a second time."""
    attention_prefetch: bool
    """Whether KV rows are loaded a pass ahead, which takes more registers."""
    attention_products: int
    """The most tokens x heads x KV rows in one launch."""
    split_attention_below: int
    """With fewer tokens than this, each token's KV rows are split over several threadgroups."""
    split_attention_heads: int
    """As `attention_heads`, when they are split."""
    split_attention_passes: int
    """The fewest passes of 32 rows that a threadgroup then takes. More leave less to merge."""
    index_tokens: int
    """How many tokens share one decoding of the indexer's keys."""
    index_tiles: int
    """How many tiles of 16 decoded keys a SIMD group holds: 1 or 2."""
    hyper_early_chunks: int
    """The most chunks of each stream that a thread loads before it knows their weights."""
    hyper_tokens: int
    """How many tokens share one read of a Hyper-Connection's weights."""
    fused_hyper_tokens: int
    """Up to this many tokens, a Hyper-Connection is one launch and not two."""

    # Fusions for a step of one token. Each spares a launch, and repeats its work in many cores.
    fused_router: bool
    """Whether the Hyper-Connection before the experts also gives the router's logits."""
    fused_route: bool
    """Whether the experts' first kernel chooses the experts."""
    fused_window: bool
    """Whether attention also updates the sliding window."""
    fused_merge: bool
    """Whether the product with `wo_a` merges the parts of split attention."""
    fused_index_keys: int
    """Up to this many keys, the indexer's queries are rotated and rounded where they are scored."""

    # Running a model.
    compiled_tokens: int
    """Decode steps of up to this many tokens, over the whole batch, run as compiled graphs."""
    keep_alive_seconds: float
    """How often an idle `chat` or `serve` gives the GPU a little work; 0 for never."""
    draft_round_cost: float
    """In plain decode steps, what a round of drafting and verifying costs before any draft."""
    draft_token_cost: float
    """In plain decode steps, what each draft adds to that."""


# Set from figures that others have published for Apple's GPUs. None of it was timed on one here.
METAL = Tuning(
    cores=80,
    # A matmul of so few has under two tokens in an expert's tile of eight, and few threadgroups.
    matvec_tokens=48,
    # Apple's matrix tiles run on the ordinary ALUs, so an empty column costs as much as a full one.
    tiled_from=3,
    tiled_experts=False,
    untiled_rows=(16, 4, 2),
    # Two tiles, or loading ahead, would spill past a thread's 128 registers.
    paired_tiles_columns=0,
    matmul_simds=8,
    matmul_prefetch=False,
    matmul_tokens=32,
    slab_pairs_from=NEVER,
    # They are tuned for each chip, and are the only way to an M5's tensor units.
    mlx_matmuls=True,
    dequantize_from=256,
    sort_pairs_from=64,
    attention_heads=16,
    # Apple's GPUs have no FP8 conversion, and shift at a quarter rate, so decoding is dear.
    attention_transposes=True,
    attention_prefetch=False,
    # macOS kills a launch that runs for too long.
    attention_products=1 << 28,
    split_attention_below=32,
    split_attention_heads=16,
    split_attention_passes=1,
    index_tokens=16,
    # Apple's tiles multiply floats, and two tiles widened to float would take all 128 registers.
    index_tiles=1,
    hyper_early_chunks=2,
    hyper_tokens=8,
    # The fused kernel keeps only two cores busy, and has lost to two launches on Macs.
    fused_hyper_tokens=0,
    # A launch that waits for the one before costs about 8 µs, and these two repeat little work.
    fused_router=True,
    fused_route=True,
    # The window's launch waits for nothing, and the other two repeat more than they spare.
    fused_window=False,
    fused_merge=False,
    fused_index_keys=0,
    compiled_tokens=64,
    keep_alive_seconds=1.0,
    draft_round_cost=1.2,
    draft_token_cost=0.33,
)

# Timed on an H100 and an H200.
CUDA = Tuning(
    cores=128,
    matvec_tokens=48,
    tiled_from=1,
    tiled_experts=True,
    untiled_rows=(16, 4, 2),
    paired_tiles_columns=2048,
    matmul_simds=4,
    matmul_prefetch=True,
    matmul_tokens=64,
    slab_pairs_from=NEVER,
    # There MLX's quantised matmuls are slow, and take minutes to compile.
    mlx_matmuls=False,
    dequantize_from=9,
    sort_pairs_from=64,
    attention_heads=32,
    attention_transposes=True,
    attention_prefetch=True,
    attention_products=1 << 28,
    split_attention_below=32,
    split_attention_heads=16,
    split_attention_passes=2,
    index_tokens=16,
    index_tiles=2,
    hyper_early_chunks=0,
    hyper_tokens=8,
    fused_hyper_tokens=8,
    fused_router=True,
    fused_route=True,
    fused_window=True,
    fused_merge=True,
    fused_index_keys=1 << 16,
    compiled_tokens=64,
    keep_alive_seconds=0,
    draft_round_cost=1.2,
    draft_token_cost=0.2,
)

TABLES = {"metal": METAL, "cuda": CUDA}

# The values that `dsv4 tune` tries, with the likeliest gains first in case its time runs out. They
# include both tables' own, and each must work beside any value of the other fields.
CANDIDATES: dict[str, tuple[Any, ...]] = {
    "tiled_from": (1, 2, 3),
    "tiled_experts": (False, True),
    "fused_hyper_tokens": (0, 2, 8),
    "fused_router": (False, True),
    "fused_route": (False, True),
    "fused_window": (False, True),
    "split_attention_passes": (1, 2, 4),
    "fused_merge": (False, True),
    "fused_index_keys": (0, 1 << 16),
    "mlx_matmuls": (False, True),
    "matvec_tokens": (8, 16, 48, 128),
    "matmul_tokens": (16, 32, 64),
    "matmul_prefetch": (False, True),
    "slab_pairs_from": (8192, NEVER),
    "attention_prefetch": (False, True),
    "attention_transposes": (False, True),
    "attention_heads": (8, 16, 32),
    "dequantize_from": (9, 64, 256, NEVER),
    "index_tiles": (1, 2),
    "untiled_rows": ((16, 4, 2), (8, 4, 2), (4, 2), (16,)),
    "paired_tiles_columns": (0, 2048, 8192),
    "cores": (20, 40, 80, 128),
    "split_attention_heads": (8, 16, 32),
    "split_attention_below": (9, 32, 128),
    "matmul_simds": (4, 8),
    "index_tokens": (8, 16, 32),
    "hyper_early_chunks": (0, 2, 4),
    "hyper_tokens": (4, 8),
    "sort_pairs_from": (64, 256),
}

# Choices that may pay only together. Each threadgroup of `wo_a` repeats a fused merge, so that
# needs tiles, which make for few threadgroups, and few parts to merge.
_MERGED = {"fused_merge": True, "tiled_from": 1, "split_attention_passes": 2}
_FUSED = {"fused_hyper_tokens": 8, "fused_window": True, "fused_index_keys": 1 << 16}
COMBINATIONS: tuple[dict[str, Any], ...] = (_MERGED | _FUSED, _MERGED, _FUSED)


def table_for(platform: str) -> Tuning:
    """That platform's built-in table, unless the environment names another."""
    name = os.environ.get(VARIABLE) or platform
    if name not in TABLES:
        raise Error(f"{VARIABLE} is {name!r}. Set it to {' or '.join(TABLES)}, or unset it.")
    return TABLES[name]
