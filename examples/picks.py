"""Draw what the indexer picks in a story, as picks.png: python examples/picks.py [MODEL]"""

import sys
from pathlib import Path

import mlx.core as mx

import dsv4_mlx

model, tokenizer = dsv4_mlx.load(*sys.argv[1:2])
story = Path(__file__).with_name("story.txt").read_text(encoding="utf-8").strip()

with dsv4_mlx.record(model, "layers.*.attn.selected", "layers.*.attn.index_scores") as trace:
    model(mx.array([tokenizer.encode(tokenizer.bos_token + story)]))
dsv4_mlx.plot.picks(trace, tokenizer).savefig("picks.png")
print("Wrote picks.png")
