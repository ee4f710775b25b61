"""Registers and spills of every kernel that a model launches. It needs nvcc, but no GPU.

Apple's compiler reports neither, and gives a thread at most 128 registers. Both preludes hold
values in the same types, so nvcc's count under that limit stands in for it. The exit status is 1
if any kernel spills.
"""

from __future__ import annotations

import argparse
import re
import shutil
import subprocess
import tempfile
from hashlib import sha256
from itertools import product
from pathlib import Path

import mlx.core as mx

from dsv4_mlx.backend import Op
from dsv4_mlx.backend.tuning import TABLES
from dsv4_mlx.bench.launch_log import Kernel, LaunchLog
from dsv4_mlx.bench.random import EXPERT_FORMATS, LAYOUTS, random_model
from dsv4_mlx.config.presets import PRESETS
from dsv4_mlx.formats.blocks import UNMOVED
from dsv4_mlx.layers.linear import BlockLinear

NVCC = ["nvcc", "-arch=sm_90", "-std=c++17", "-cubin", "-maxrregcount=128", "--resource-usage"]
CACHE = Path(tempfile.gettempdir(), "dsv4-mlx-registers")
# Tokens and context: decode with and without a group to compress, verifying, and prefill.
PASSES = [
    *((1, context) for context in (1000, 131071, 131073)),
    *((tokens, 32768) for tokens in (2, 3, 4, 6, 8, 9, 17, 100, 300, 2048)),
]
TYPES = {
    mx.float32: "float",
    mx.bfloat16: "__nv_bfloat16",
    mx.float16: "__half",
    mx.int32: "int",
    mx.uint32: "unsigned",
    mx.uint16: "unsigned short",
    mx.int8: "signed char",
    mx.uint8: "unsigned char",
    mx.bool_: "bool",
}
SHAPE = "struct Shape { int n[10]; __device__ int operator[](int i) const { return n[i]; } };"


def source_of(kernel: Kernel) -> str:
    """What `mx.fast.cuda_kernel` would compile, less any launch bounds."""
    header, body = (
        re.sub(r'#include "(.+)"', lambda match: Path(match[1]).read_text(), text)
        for text in (kernel.header, kernel.body)
    )
    parameters = []
    for name, dtype, _ in kernel.inputs:
        parameters.append(f"const {TYPES[dtype]}* {name}")
        if f"{name}_shape" in body:
            parameters.append(f"const __grid_constant__ Shape {name}_shape")
    parameters += [f"{TYPES[dtype]}* {name}" for name, dtype, _ in kernel.outputs]
    kinds = [
        f"{'typename' if isinstance(value, mx.Dtype) else type(value).__name__} {name}"
        for name, value in kernel.template
    ]
    values = [TYPES[v] if isinstance(v, mx.Dtype) else str(int(v)) for _, v in kernel.template]
    header = re.sub(r"__launch_bounds__\(.*\)", "", header)
    return (
        f"{header}\n{SHAPE}\ntemplate <{', '.join(kinds)}>\n"
        f"__global__ void kernel({', '.join(parameters)}) {{\n{body}\n}}\n"
        f"void* instance = (void*)kernel<{', '.join(values)}>;\n"
    )


def usage(source: str) -> tuple[int, int, int]:
    """Registers, bytes spilled, and bytes of arrays that the compiler put on the stack."""
    report = CACHE / f"{sha256(f'{NVCC}{source}'.encode()).hexdigest()[:24]}.txt"
    if not report.exists():
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "kernel.cu").write_text(source)
            done = subprocess.run([*NVCC, "kernel.cu"], cwd=folder, capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(f"nvcc failed:\n{done.stderr}")
        CACHE.mkdir(exist_ok=True)
        report.write_text(done.stdout + done.stderr)
    registers, spilled, stack = (
        max(map(int, re.findall(rf"(\d+) {what}", report.read_text())))
        for what in ("registers", "bytes spill stores", "bytes stack frame")
    )
    return registers, spilled, stack


def kernels_of(
    table: str, shapes: str, layout: str, experts: str | None, streamed: bool
) -> dict[Kernel, Op]:
    model = random_model(
        shapes, layout, experts=experts, share_experts=True, dtype=mx.bfloat16, lazy=True
    )
    for path, module in model.named_modules():
        if streamed and ".ffn.experts." in path and isinstance(module, BlockLinear):
            module.format = UNMOVED.get(module.format, module.format)
    backend, found = LaunchLog("cuda", TABLES[table]), {}
    for tokens, context in PASSES:
        backend.read(model, 1, tokens, context)
        found |= {kernel: op for op, kernel in backend.launches}
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--table", choices=list(TABLES), default="metal")
    parser.add_argument("--shapes", choices=list(PRESETS), action="append", help="default: flash")
    parser.add_argument("--layout", choices=list(LAYOUTS), action="append", help="default: q2")
    parser.add_argument(
        "--experts", choices=list(EXPERT_FORMATS), action="append", help="their type"
    )
    parser.add_argument("--streamed", action="store_true", help="experts in the file's layout")
    parser.add_argument("--kernel", default="", help="only those whose name matches this regex")
    args = parser.parse_args()
    if shutil.which("nvcc") is None:
        raise SystemExit("nvcc is not on the PATH. Install NVIDIA's CUDA toolkit.")

    variants: dict[str, tuple[str, Op]] = {}
    for shapes in args.shapes or ["flash"]:
        for layout, experts in product(args.layout or ["q2"], args.experts or [None]):
            for kernel, op in kernels_of(
                args.table, shapes, layout, experts, args.streamed
            ).items():
                name = kernel.name.removeprefix("dsv4_").rpartition("_")[0]
                if re.search(args.kernel, name):
                    variants[source_of(kernel)] = name, op

    print(f"{'kernel':16}{'registers':>10}{'spilled':>9}{'stack':>7}  variant (sizes in bytes)")
    spilling = 0
    for source, (name, op) in sorted(variants.items(), key=lambda item: item[1][0]):
        registers, spilled, stack = usage(source)
        spilling += spilled > 0
        variant = re.sub(r"mlx\.core\.|name=|'|, \w*eps=[^,)]+", "", repr(op))
        print(f"{name:16}{registers:10}{spilled:9}{stack:7}  {variant}", flush=True)
    print(f"{spilling} of {len(variants)} kernels spill.")
    return 1 if spilling else 0


if __name__ == "__main__":
    raise SystemExit(main())
