"""Read a text once, then answer from its cache on disk: python examples/resume.py [MODEL]"""

import sys
import tempfile
from pathlib import Path

import dsv4_mlx

model, tokenizer = dsv4_mlx.load(*sys.argv[1:2])
story = Path(__file__).with_name("story.txt").read_text(encoding="utf-8").strip()

with tempfile.TemporaryDirectory() as folder:
    for _ in range(2):
        # A new session knows only what is in the folder, as a new process would.
        session = dsv4_mlx.Session(model, tokenizer, cache_dir=folder)
        print(repr(session.generate(story, max_tokens=6)), "-", session.stats)
