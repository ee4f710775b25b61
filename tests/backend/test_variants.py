"""No kernel is compiled unchecked: the ops' examples launch every text that real calls launch."""

import itertools
from dataclasses import replace

import mlx.core as mx
import pytest
from short_configs import SHORT_FLASH, SHORT_V41

import dsv4_mlx
from dsv4_mlx.backend.op import CHECK_SIZE
from dsv4_mlx.backend.tuning import TABLES
from dsv4_mlx.bench.launch_log import LaunchLog
from dsv4_mlx.bench.random import random_model

# At batch 1, its decode step has inputs of under 8 elements that the real models' steps have not.
NARROW_V41 = replace(SHORT_V41, index_topk=5, candidate_topk_blocks=3, n_routed_experts=7)


def lazy(config, layout):
    return lambda: random_model(config, layout, share_experts=True, dtype=mx.bfloat16, lazy=True)


MODELS = {
    "flash-q2": lazy(SHORT_FLASH, "q2"),
    "flash-2bit": lazy(SHORT_FLASH, "mlx-2bit"),
    "v41": lazy(SHORT_V41, "release"),
    "narrow": lazy(NARROW_V41, "q2"),
    "demo": lambda: dsv4_mlx.load_model(backend="reference"),
}
TOKENS = [*range(1, 10), 16, 17, 31, 32, 49, 100, 300, 2048]
# The next token completes no group, a small one, or all. The last context takes three top-k rounds.
CONTEXTS = [0, 2, 127, 4099, 32768, 131073, (1 << 20) - 2049]


def passes():
    """Decode at every context. Other passes take the contexts in turn."""
    contexts = itertools.cycle(CONTEXTS)
    for batch in (1, 2, 9):
        yield from ((batch, 1, context) for context in CONTEXTS)
        yield from ((batch, tokens, next(contexts)) for tokens in TOKENS[1:])


@pytest.mark.parametrize("table", TABLES)
@pytest.mark.parametrize("name", MODELS)
def test_every_kernel_that_a_model_launches_is_one_that_its_op_s_example_launches(name, table):
    model, backend, launched = MODELS[name](), LaunchLog("metal", TABLES[table]), {}
    for size in passes():
        backend.read(model, *size)
        for op, kernel in backend.launches:
            launched.setdefault(op, {}).setdefault(kernel, size)
    assert len(launched) > 20

    unchecked = []
    for op, kernels in launched.items():
        backend.launches = []
        backend.run(op, *op.example(CHECK_SIZE))
        checked = {kernel for _, kernel in backend.launches}
        unchecked += [(op, k.name, size) for k, size in kernels.items() if k not in checked]
    assert not unchecked
