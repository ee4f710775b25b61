"""Streaming experts from disk, on a local checkpoint. Its weights may be random.

disk    Reads misses as a model would, but computes nothing, so it needs no GPU. The target is 85%
        of what fio gets from the same file, with reads of the same size and as many at a time.
model   For each --memory-gb: reads a 32K context in two prompts, then decodes with synthetic
        routing. The targets are a peak within that memory, 1.2 times the experts' bytes for a
        16K prompt, and 1.25 * (resident time + bytes missed / storage speed) + 10 ms for a token.
"""

from __future__ import annotations

import argparse
import gc
import json
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import mlx.core as mx
import numpy as np
import routing

import dsv4_mlx
from dsv4_mlx.bench.measure import filled_cache
from dsv4_mlx.bench.random import LAYOUTS, random_model
from dsv4_mlx.cache import LayerCache
from dsv4_mlx.checkpoint import build, memory
from dsv4_mlx.checkpoint.checkpoint import Checkpoint, open_checkpoint
from dsv4_mlx.checkpoint.sources import locate
from dsv4_mlx.models import Model
from dsv4_mlx.ops.route import Route
from dsv4_mlx.streaming.budget import Budget
from dsv4_mlx.streaming.files import DISK_BLOCK
from dsv4_mlx.streaming.jobs import READERS
from dsv4_mlx.streaming.slots import Counters, Load
from dsv4_mlx.streaming.speed import disk_speed
from dsv4_mlx.streaming.store import ExpertStore

_TRIAL_BYTES = 1e9
_ROUNDS = 5
_SETTLING = 16
"""Untimed steps after the pool is filled."""


def disk(checkpoint: Checkpoint, args: argparse.Namespace) -> None:
    budget = Budget(str(checkpoint), *build.skeleton(checkpoint))
    store = ExpertStore(checkpoint.folder.path, budget)
    store.open(budget.divide(min(budget.needs.experts / 2, 4e9)))
    print(f"Medians of {_ROUNDS} rounds that take turns with fio, in GB/s")
    print(f"{'misses at once':>15}{'ours':>7}{'fio':>7}{'ratio':>7}{'fio, huge pages':>17}")
    for burst in (1, budget.used, store.layers[0].count):
        sizes = _sizes_read(store, burst)
        rounds = [
            (_read_misses(store, burst), _fio(store, sizes, False), _fio(store, sizes, True))
            for _ in range(_ROUNDS)
        ]
        ours, plain, huge = np.median(rounds, axis=0) / 1e9
        print(f"{burst:>15}{ours:>7.2f}{plain:>7.2f}{ours / plain:>7.0%}{huge:>17.2f}", flush=True)

    def bring(routed: np.ndarray) -> None:
        store.begin_pass(1)
        for layer in range(len(store.layers)):
            store.bring(layer, store.note(layer, routed[layer][None]))

    trace = _trace(args, store)
    _replay(store, checkpoint, trace, [partial(bring, routed) for routed in trace], resident=0)


def _sizes_read(store: ExpertStore, burst: int) -> list[int]:
    """Of the reads that bring so many experts of one layer."""
    experts = np.arange(burst)
    return Load(store.files, store.layers[0], experts, store.pools[0], experts).sizes


def _read_misses(store: ExpertStore, burst: int) -> float:
    """Bytes a second, when one layer after another misses so many experts."""
    layers, random = store.layers, np.random.default_rng()
    orders = [random.permutation(layer.count) for layer in layers]
    places = [(n, at) for at in range(0, layers[0].count, burst) for n in range(len(layers))]
    for pool in store.pools:
        pool.evict(slice(None))
    _leave_page_cache(store)
    before, started = store.counters.bytes_read, time.perf_counter()
    for layer, at in places:
        store.bring(layer, orders[layer][at : at + burst])
        if store.counters.bytes_read - before > _TRIAL_BYTES:
            break
    return (store.counters.bytes_read - before) / (time.perf_counter() - started)


def _fio(store: ExpertStore, sizes: list[int], huge_pages: bool) -> float:
    """Bytes a second with as many uncached reads of that size under way; NaN without fio."""
    if not shutil.which("fio"):
        return float("nan")
    reads, size = min(len(sizes), READERS.count), round(np.mean(sizes) / DISK_BLOCK) * DISK_BLOCK
    path = str(max(store.files.values(), key=lambda file: file.path.stat().st_size).path)
    command = ["fio", "--name=misses", "--filename=" + path.replace(":", r"\:"), "--readonly"]
    command += ["--rw=randread", "--direct=1", "--ioengine=psync", "--randrepeat=0", "--thread"]
    command += [
        f"--bs={size}",
        f"--numjobs={reads}",
        f"--io_size={_TRIAL_BYTES // reads:.0f}",
    ]
    command += ["--group_reporting", "--output-format=json", *["--iomem_align=8m"] * huge_pages]
    # With this, glibc asks for huge pages for its large allocations, as NumPy does for ours.
    tunables = {"GLIBC_TUNABLES": f"glibc.malloc.hugetlb={huge_pages:d}"}
    report = subprocess.check_output(command, env=os.environ | tunables)
    return json.loads(report)["jobs"][0]["read"]["bw_bytes"]


def model(checkpoint: Checkpoint, args: argparse.Namespace) -> None:
    print(mx.device_info().get("device_name", "unknown device"))
    resident = _resident_seconds(checkpoint, args)
    print(f"resident, with random weights and one set of experts: {1e3 * resident:.1f} ms a token")
    for gigabytes in args.memory_gb:
        gc.collect()
        mx.clear_cache()
        mx.reset_peak_memory()
        os.environ[memory.OVERRIDE] = str(gigabytes)
        _within_limit(dsv4_mlx.load_model(args.model), checkpoint, args, resident)
        print(f"peak memory: {mx.get_peak_memory() / 1e9:.2f} GB of {gigabytes:g}\n", flush=True)


def _within_limit(
    model: Model, checkpoint: Checkpoint, args: argparse.Namespace, resident: float
) -> None:
    if not model.streaming:
        raise SystemExit("The model fits, so nothing streams. Pass a smaller --memory-gb.")
    store, size = model.streaming.store, args.context // 2
    cache = (
        model.make_cache() if args.prompts == 2 else filled_cache(model, (2 - args.prompts) * size)
    )
    prompts = np.random.default_rng(0).integers(0, model.config.vocab_size, (args.prompts, size))
    for prompt in prompts:
        _leave_page_cache(store)
        before, started = model.streaming.counters(), time.perf_counter()
        model(mx.array(prompt[None]), cache)
        mx.eval([entry.state for entry in cache])
        seconds, reads = time.perf_counter() - started, model.streaming.counters() - before
        print(
            f"{len(prompt)} tokens in {seconds:.1f} s, of which {reads.wait_seconds:.1f} s waiting "
            f"for reads; {reads.bytes_read / store.budget.needs.experts:.2f} of the experts' bytes",
            flush=True,
        )
    trace = _trace(args, store)
    store.usage.scores[:] = 0
    # Token n is routed as the trace's nth, by tables like those of the hashed layers.
    for number, layer in enumerate(model.layers):
        gate = layer.ffn.gate
        experts, used, _, scale = gate.settings.args
        gate.settings = partial(Route, experts, used, True, scale)
        # The sum is in the GPU's own memory. On CUDA, an array from the host is paged in as used.
        gate.tid2eid = mx.array(np.resize(trace[:, number], (model.config.vocab_size, used))) + 0
        mx.eval(gate.tid2eid)
    model.runner.hash_tables.clear()
    steps = [partial(_step, model, cache, token) for token in range(len(trace))]
    _replay(store, checkpoint, trace, steps, resident)


def _resident_seconds(checkpoint: Checkpoint, args: argparse.Namespace) -> float:
    """Of a decode step, each built while the one before runs."""
    model = random_model(checkpoint.config, args.layout, share_experts=True)
    cache, token, times = filled_cache(model, args.context), mx.array([[0]]), []
    for _ in range(16 + args.tokens):
        following = model(mx.stop_gradient(token), cache).argmax(axis=-1)
        mx.async_eval(following)
        mx.eval(token)
        token = following
        times.append(time.perf_counter())
    return float(np.median(np.diff(times[15:])))


def _step(model: Model, cache: list[LayerCache], token: int) -> None:
    mx.eval(model(mx.array([[token]]), cache).argmax(axis=-1))


def _trace(args: argparse.Namespace, store: ExpertStore) -> np.ndarray:
    if (store.layers[0].count, store.budget.used) != (routing.EXPERTS, routing.USED):
        raise SystemExit("The synthetic routing is for V4 Flash's experts. Give one of its files.")
    return routing.fitted(args.routing, args.tokens)[:, : len(store.layers)]


def _replay(
    store: ExpertStore,
    checkpoint: Checkpoint,
    trace: np.ndarray,
    steps: list[Callable[[], None]],
    resident: float,
) -> None:
    """The pool starts as after a restart, with the experts that the trace's start used most."""
    for routed in trace[: routing.WARM_UP - _SETTLING]:
        store.begin_pass(1)
        for layer, experts in enumerate(routed):
            store.note(layer, experts[None])
    store.open({layer.layout: store.pools[n].count for n, layer in enumerate(store.layers)})
    for step in steps[routing.WARM_UP - _SETTLING : routing.WARM_UP]:
        step()
    tensors = [tensor for layer in store.layers for tensor in layer.tensors]
    speed = np.median([disk_speed(checkpoint.folder.path, tensors) for _ in range(_ROUNDS)])
    before, seconds, count = store.counters - Counters(), 0.0, len(steps) - routing.WARM_UP
    for step in steps[routing.WARM_UP :]:
        _leave_page_cache(store)
        started = time.perf_counter()
        step()
        seconds += time.perf_counter() - started
    reads = store.counters - before
    limit = 1.25 * (resident + reads.bytes_read / count / speed) + 0.01
    print(f"{count} tokens, keeping {store.nbytes / store.budget.needs.experts:.0%}: {reads}")
    print(
        f"a token: {1e3 * seconds / count:.1f} ms; the target is {1e3 * limit:.1f} ms, "
        f"with storage at {speed / 1e9:.2f} GB/s"
    )


def _leave_page_cache(store: ExpertStore) -> None:
    for file in store.files.values():
        file.forget()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("part", choices=["disk", "model"])
    parser.add_argument("--model", required=True, help="a folder or a GGUF file")
    parser.add_argument("--layout", choices=list(LAYOUTS), default="q2", help="that of --model")
    parser.add_argument("--memory-gb", type=float, nargs="+", default=[27, 48])
    parser.add_argument("--context", type=int, default=32768)
    parser.add_argument(
        "--prompts",
        type=int,
        choices=[0, 1, 2],
        default=2,
        help="with fewer, random rows come first",
    )
    parser.add_argument("--tokens", type=int, default=128, help="how many decode steps to time")
    default = Path(__file__).resolve().parents[2] / "shared" / "routing"
    parser.add_argument(
        "--routing", type=Path, default=default, help="the published tables' folder"
    )
    args = parser.parse_args()
    if not args.routing.is_dir():
        raise SystemExit(f"{args.routing} is missing. Give the routing tables with --routing.")
    # Made-up routing must not replace the experts that are remembered for this model.
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["XDG_CACHE_HOME"] = scratch
        (disk if args.part == "disk" else model)(open_checkpoint(*locate(args.model)), args)
        gc.collect()


if __name__ == "__main__":
    main()
