"""Model configs, and the plan that each layer is built from."""

from .v4 import ALL_RATIOS, INDEXED_RATIO, ROPE_DIMS, Config, LayerPlan, Rope, Yarn, refusal

__all__ = [
    "ALL_RATIOS",
    "INDEXED_RATIO",
    "ROPE_DIMS",
    "Config",
    "LayerPlan",
    "Rope",
    "Yarn",
    "refusal",
]
