"""Time to the first token of a long prompt: computed, against restored from `cache_dir`.

Restoring is timed from before a new Session is made, so it includes the fingerprint of the weights,
the checksum, and tracing the decode step. Computing is timed with its kernels built, and without
the save. The ratio is given with and without the first token's step, which both must trace. The
target is 20 times faster, at 131,072 tokens of Flash.
"""

from __future__ import annotations

import os
import tempfile
import time
from pathlib import Path

import mlx.core as mx
import numpy as np
from subject import model_from, parser_for

from dsv4_mlx import Session
from dsv4_mlx.bench.measure import filled_cache
from dsv4_mlx.engine.sequence import CHUNK
from dsv4_mlx.models import Model


def report(model: Model, tokens: int = 131072, folder: str | None = None) -> None:
    prompt = np.random.RandomState(0).randint(model.config.vocab_size, size=tokens)
    _build_kernels(model, prompt)
    with tempfile.TemporaryDirectory(dir=folder) as cache_dir:
        total, expected, session = _first_token(model, prompt, cache_dir)
        computing = tokens / session.stats.prefill_tps
        del session
        (file,) = Path(cache_dir).iterdir()
        size, source = file.stat().st_size, _leave_page_cache(file)
        # A prompt makes the model let go of its traced steps, which a new process would not have.
        mx.eval(model(mx.array(prompt[None, :32]), cache=model.make_cache()))
        mx.clear_cache()
        restoring, found, session = _first_token(model, prompt, cache_dir)
    decoding = 1 / session.stats.prefill_tps
    print(f"computing {tokens} tokens: {computing:.2f} s, {tokens / computing:.0f} tokens/s")
    print(f"saving {size / 1e6:.1f} MB: {total - computing:.2f} s")
    print(f"restoring from {source}: {restoring:.2f} s, {decoding:.2f} s of it the first token")
    alone = (computing - decoding) / (restoring - decoding)
    print(f"restoring is {alone:.1f} times faster; {computing / restoring:.1f} with that token")
    if found != expected or session.stats.cached_tokens != tokens - 1:
        raise SystemExit(f"The restored cache gave {found}, not {expected}: {session.stats}")


def _first_token(
    model: Model, prompt: np.ndarray, cache_dir: str
) -> tuple[float, list[int], Session]:
    start = time.perf_counter()
    session = Session(model, None, cache_dir, draft=False)
    (piece,) = session.stream(prompt, max_tokens=1)
    return time.perf_counter() - start, piece.tokens, session


def _build_kernels(model: Model, prompt: np.ndarray) -> None:
    chunk = mx.array(prompt[None, : min(CHUNK, len(prompt) - 1)])
    for cache in (model.make_cache(), filled_cache(model, len(prompt) - chunk.size)):
        model(chunk, cache=cache)
        for _ in range(4):
            mx.eval(model(chunk[:, :1], cache=cache))
    mx.clear_cache()


def _leave_page_cache(file: Path) -> str:
    """Where the next read of `file` will come from."""
    if not hasattr(os, "posix_fadvise"):
        return "the system's file cache"
    with open(file, "rb") as handle:
        os.posix_fadvise(handle.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return "disk"


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--tokens", type=int, default=131072)
    parser.add_argument("--folder", help="on the disk to measure (default: the temporary folder)")
    args = parser.parse_args()
    report(model_from(args), args.tokens, args.folder)


if __name__ == "__main__":
    main()
