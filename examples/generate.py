"""Stream text through mlx-lm: python examples/generate.py [MODEL]"""

import sys

import mlx_lm

import dsv4_mlx

model, tokenizer = dsv4_mlx.load(*sys.argv[1:2])
prompt = tokenizer.bos_token + "Marianne felt that"  # mlx-lm does not add BOS itself.
for piece in mlx_lm.stream_generate(model, tokenizer, prompt, max_tokens=12):
    print(piece.text, end="", flush=True)
print()
