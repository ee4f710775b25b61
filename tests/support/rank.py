"""One rank of test_distributed.py. It saves what it computed as <out>/<mode>-<rank>.npz."""

import os
import signal
import sys
from pathlib import Path

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten
from mlx_lm.generate import BatchGenerator, generate_step
from mlx_lm.utils import sharded_load

import dsv4_mlx
from dsv4_mlx.cache import trim
from dsv4_mlx.runner import runner

PROMPT = [(7 * n * n + 3 * n) % 250 for n in range(125)]


def exercise(model):
    """Chunked prefill, decode across a group's edge, a long trim, a batch, and a lazy long call."""
    model.round_trips = False
    cache = model.make_cache()
    steps = generate_step(
        mx.array(PROMPT), model, max_tokens=6, prompt_cache=cache, prefill_step_size=50
    )
    tokens = [token for token, _ in steps]
    trim(cache, 111)
    trimmed = np.array(model(mx.array([[5, 6]]), cache))
    generator = BatchGenerator(model, max_tokens=3)
    generator.insert([PROMPT[:9], PROMPT[3:7]])
    batch = [[response.token for response in generator.next_generated()] for _ in range(3)]
    generator.close()
    before, runner.CHUNK = runner.CHUNK, 8
    scored = np.array(model(mx.array([PROMPT[:32]])))
    runner.CHUNK = before
    return {"tokens": tokens, "trimmed": trimmed, "batch": batch, "scored": scored}


def weight_bytes(model):
    return sum(array.nbytes for _, array in tree_flatten(model.parameters()))


def main(task, *paths):
    mx.set_default_device(mx.cpu)
    dsv4_mlx.register()
    group = mx.distributed.init(strict=True, backend="ring")
    if task == "compute":
        folder, out = map(Path, paths)
        for mode, source in [("tensor", folder), ("pipeline", out / f"files-{group.rank()}")]:
            before = mx.get_active_memory()
            model, _ = sharded_load(str(source), **{f"{mode}_group": group})
            held = mx.get_active_memory() - before
            np.savez(out / f"{mode}-{group.rank()}.npz", held=held, **exercise(model))
            del model
        return
    model, _ = sharded_load(paths[0], **{f"{task}_group": group})
    for count, _ in enumerate(generate_step(mx.array(PROMPT[:4]), model, max_tokens=100)):
        if count == 2 and group.rank() == int(paths[1]):
            os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    main(*sys.argv[1:])
