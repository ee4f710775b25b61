"""The real widths, with one layer of every kind."""

from dataclasses import replace

from dsv4_mlx.config.presets import FLASH, V41

SHORT_FLASH = replace(FLASH, num_hidden_layers=4, compress_ratios=(0, 4, 128, 4, 0))
SHORT_V41 = replace(
    V41,
    num_hidden_layers=6,
    compress_ratios=(0, 2, 2, 1, 1, 1, 0, 0, 0),
    kv_source_layer_ids=(1, 3),
    index_source_layer_ids=(1, 3, 5),
    candidate_source_layer_id=3,
    dspark_target_layer_ids=(3, 4, 5),
    engram=replace(V41.engram, layer_ids=(1, 2)),
)
