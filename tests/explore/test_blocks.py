"""A hook is on for just as long as its `with` block, whatever interrupts it."""

import contextlib
import itertools
import sys
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import numpy as np
import pytest
from small_model import small_model

from dsv4_mlx import Error, edit, record, steer
from dsv4_mlx.hooks import Hooks

BLOCKS = {
    "record": lambda model: record(model, "embed"),
    "steer": lambda model: steer(model, np.ones(128)),
    "edit": lambda model: edit(model, {"embed": lambda value, _: value}),
}


@pytest.fixture(scope="module")
def model():
    return small_model()


@pytest.fixture(params=BLOCKS)
def block(request, model):
    return BLOCKS[request.param](model)


def interrupted(block, at):
    """Whether Ctrl-C came: at the `at`th call or line that entering and leaving the block run."""
    events, tracer = itertools.count(), sys.gettrace()

    def ctrl_c(frame, event, _):
        if event in ("call", "line") and next(events) == at:
            raise KeyboardInterrupt
        return ctrl_c

    try:
        sys.settrace(ctrl_c)
        with block:
            pass
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(tracer)
    return False


def test_ctrl_c_at_any_point_leaves_the_hook_off(model, block):
    for at in itertools.count():
        came = interrupted(block, at)
        assert model.hooks == Hooks()
        if not came:
            break
    assert at > 5


def test_a_block_can_be_used_again_but_not_inside_itself(model, block):
    with contextlib.ExitStack() as stack:
        stack.enter_context(block)
        with pytest.raises(Error, match="already open"), block:
            pass
        assert model.hooks != Hooks()
    assert block(lambda: model.hooks)() != Hooks() == model.hooks  # As a decorator.


def test_a_block_affects_every_thread(model):
    mx.eval(model.parameters())
    with record(model, "embed") as trace, ThreadPoolExecutor(1) as other:
        other.submit(lambda: mx.eval(model(mx.array([[1, 2]])))).result()
    assert trace.tokens.tolist() == [[1, 2]]
