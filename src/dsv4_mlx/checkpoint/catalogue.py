"""Published checkpoints that have a short name. `dsv4 models` lists them."""

from __future__ import annotations

import os
from typing import NamedTuple


class Listed(NamedTuple):
    """Sizes are in GB, from the files' tensor listings or from their publishers."""

    name: str
    about: str
    source: str
    download: float
    weights: float
    """In memory, without a drafter. V4.1's Engram tables stay on disk."""
    experts: float
    """The part of `weights` that is routed experts."""
    layers: int
    width: int
    """The hidden size."""
    drafter: str | None = None
    """A drafter that is published apart. It is downloaded when something first drafts."""
    drafter_download: float = 0


_DS4 = "antirez/deepseek-v4-gguf:DeepSeek-V4-"
_DS4_41 = "antirez/deepseek-v4.1-flash-gguf:DeepSeek-V4.1-Flash-"
_REST_Q8 = "AProjQ8-SExpQ8-OutQ8"
_REST_F16 = "F16HC-F16Compressor-F16Indexer-Q8Attn-Q8Shared-Q8Out"
_DSPARK_0731 = f"{_DS4}Flash-DSpark-support-0731.gguf", 6.0

# From the smallest to the largest of each model.
_LISTED = (
    Listed(
        "flash-q2",
        "V4 Flash 0731, 2-bit experts",
        f"{_DS4}Flash-IQ2XXS-w2Q2K-{_REST_Q8}-chat-v2-imatrix-0731.gguf",
        *(86.7, 86.7, 77.9, 43, 4096),
        *_DSPARK_0731,
    ),
    Listed(
        "flash-q2-q4",
        "V4 Flash 0731, 4-bit experts in six layers",
        f"{_DS4}Flash-Layers37-42Q4KExperts-OtherExpertLayersIQ2XXSGateUp-Q2KDown-{_REST_Q8}"
        "-chat-v2-imatrix-fixed-0731.gguf",
        *(97.6, 97.6, 88.8, 43, 4096),
        *_DSPARK_0731,
    ),
    Listed(
        "flash-4bit",
        "V4 Flash preview, MLX 4-bit",
        "mlx-community/DeepSeek-V4-Flash-4bit",
        *(151.5, 151.5, 147.2, 43, 4096),
        *("Vontra/DeepSeek-V4-Flash-DSpark-MLX", 10.7),
    ),
    Listed(
        "flash-mxfp4",
        "V4 Flash 0731, experts as released",
        f"{_DS4}Flash-MXFP4Experts-{_REST_F16}-chat-v2-mxfp4-0731.gguf",
        *(156.0, 156.0, 147.2, 43, 4096),
        *_DSPARK_0731,
    ),
    Listed(
        "flash-0731",
        "V4 Flash 0731, DeepSeek's release",
        "deepseek-ai/DeepSeek-V4-Flash-0731",
        *(166.9, 156.2, 147.2, 43, 4096),
    ),
    Listed(
        "v41-q2",
        "V4.1 Flash 1017, 2-bit experts",
        f"{_DS4_41}1017-IQ2_XXS-Q2_K-imatrix.gguf",
        *(365.7, 162.9, 152.9, 40, 5120),
    ),
    Listed(
        "v41-1017",
        "V4.1 Flash 1017, DeepSeek's release",
        "deepseek-ai/DeepSeek-V4.1-Flash-1017",
        *(510.3, 299.8, 288.8, 40, 5120),
    ),
    Listed(
        "pro-q2",
        "V4 Pro 0813, 2-bit experts",
        f"{_DS4}Pro-IQ2XXS-w2Q2K-{_REST_Q8}-Instruct-imatrix-0813.gguf",
        *(464.6, 464.6, 435.2, 61, 7168),
    ),
)
CATALOGUE = {listed.name: listed for listed in _LISTED}


def named(source: object) -> Listed | None:
    """The checkpoint that has this short name, unless a file or folder here has it too."""
    return CATALOGUE.get(source) if isinstance(source, str) and not os.path.exists(source) else None
