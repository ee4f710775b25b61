"""Figures of what `record` kept. They need matplotlib: `pip install "dsv4-mlx[plot]"`.

Each function returns a figure that a notebook shows as it is, and that a script can `savefig`.
`token` counts the trace's tokens, from the end if negative, and `batch` picks a batch row.
"""

from .attending import attention, attention_shares, pooling
from .indexer import picks
from .layers import expert_load, logit_lens, stream_mixing
from .sizes import cache_size
from .sweeps import patching

__all__ = [
    "attention",
    "attention_shares",
    "cache_size",
    "expert_load",
    "logit_lens",
    "patching",
    "picks",
    "pooling",
    "stream_mixing",
]
