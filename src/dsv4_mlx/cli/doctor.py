"""Check every kernel against its reference at the real models' shapes, and time both.

The report holds no path or user name, so it can be pasted into a bug report as it is. The exit
status is 1 if any check fails.
"""

from __future__ import annotations

import argparse
import platform
import re
from importlib import metadata

import mlx.core as mx

from ..backend import BACKENDS, Op, Size, Target, open_backend
from ..bench.random import LAYOUTS, random_model
from ..bench.timing import ops_of, trial
from ..config.presets import PRESETS

_PACKAGES = ("dsv4-mlx", "mlx", "mlx-lm", "numpy")
_MLX_BUILDS = ("mlx-metal", "mlx-cpu", "mlx-cuda-12", "mlx-cuda-13")
_PASSES = {
    "prefill": Size(batch=1, tokens=509, context=8195),
    "decode": Size(batch=1, tokens=1, context=8191),
    "decode, far": Size(batch=1, tokens=1, context=131072),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--shapes", choices=list(PRESETS), action="append", help="default: all")
    parser.add_argument("--layout", choices=list(LAYOUTS), action="append", help="default: all")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--backend", choices=BACKENDS[:3], default="auto")


def run(args: argparse.Namespace) -> int:
    target = open_backend(args.backend).target
    print("```")
    sound = describe_machine()
    if target is None:
        print("\nMLX sees no GPU, so no kernel was checked. Models run on the reference ops.")
    else:
        done: set[Op] = set()
        verdicts = [
            verdict
            for shapes in args.shapes or PRESETS
            for layout in args.layout or LAYOUTS
            for verdict in _check_model(target, shapes, layout, getattr(mx, args.dtype), done)
        ]
        print(f"\n{sum(verdicts)} of {len(verdicts)} {target.platform} kernel variants passed.")
        sound &= all(verdicts)
    print("```")
    return 0 if sound else 1


def _versions(names: tuple[str, ...]) -> list[str]:
    found = []
    for name in names:
        found += [f"{name} {d.version}" for d in metadata.distributions(name=name)][:1]
    return found


def describe_machine() -> bool:
    info, builds = mx.device_info(), _versions(_MLX_BUILDS)
    system = f"macOS {platform.mac_ver()[0]}" if platform.mac_ver()[0] else platform.system()
    print(f"system    {system} {platform.machine()}, Python {platform.python_version()}")
    print(f"packages  {', '.join(_versions(_PACKAGES) + builds)}")
    memory = int(info.get("memory_size") or info.get("total_memory") or 0)
    size = f", {memory / 2**30:.0f} GiB" if memory else ""
    print(f"device    {info.get('device_name')} ({info.get('architecture')}){size}")
    if len(builds) > 1:
        names = " ".join(build.split()[0] for build in builds)
        print(
            f"\nFAILED: {' and '.join(builds)} write the same files. Run `pip uninstall -y {names}`"
            " and install only the one that you want."
        )
    return len(builds) <= 1


def _check_model(
    target: Target, shapes: str, layout: str, dtype: mx.Dtype, done: set[Op]
) -> list[bool]:
    model = random_model(shapes, layout, share_experts=True, dtype=dtype, lazy=True)
    print(f"\n{shapes} shapes, {layout} weights; variants that were checked above are left out")
    print(f"{'':7}{'pass':12}{'error':>8}{'kernel':>10}{'reference':>11}  op (times in us)")
    verdicts = []
    for name, size in _PASSES.items():
        for op, example in ops_of(model, target, size).items():
            if op not in done:
                done.add(op)
                verdicts.append(_check_op(target, op, example, name))
                mx.clear_cache()
    return verdicts


def _check_op(target: Target, op: Op, size: Size, name: str) -> bool:
    variant = re.sub(r"mlx\.core\.|name=|'|, \w*eps=[^,)]+", "", repr(op))
    try:
        error, kernel, reference = trial(op, target, size)
    except (RuntimeError, ValueError) as failure:
        print(f"FAILED {name:41}  {variant}\n{str(failure).strip()[:2000]}", flush=True)
        return False
    passed = error <= op.tolerance
    figures = f"{error:8.1e}{kernel * 1e6:10.0f}{reference * 1e6:11.0f}"
    print(f"{'ok' if passed else 'FAILED':7}{name:12}{figures}  {variant}", flush=True)
    return passed
