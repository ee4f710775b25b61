"""A gradient through `edit`, `steer` or `record` is the true one, or an `Error`."""

import mlx.core as mx
import numpy as np
import pytest
from small_model import References, small_model, small_model_41, some_tokens

from dsv4_mlx import Error, edit, record, steer
from dsv4_mlx.explore import find_directions, gradients
from dsv4_mlx.explore.catalog import split

TOKENS = mx.array([some_tokens(9)])
VECTOR = mx.array(np.random.RandomState(0).standard_normal(128).astype(np.float32))


def metric(logits):
    return logits[0, -1, 3] - logits[0, -1, 5]


def slope(function, at, step=1e-2):
    return float(function(at + step) - function(at - step)) / (2 * step)


@pytest.fixture(scope="module")
def model():
    return small_model()


@pytest.mark.parametrize("make", [small_model, small_model_41])
def test_gradients_at_every_kind_of_name_match_finite_differences(make):
    model = make()
    found = gradients(model, TOKENS, metric, "*")
    with record(model, *found) as trace:
        model(TOKENS)
    assert {n: g.shape for n, g in found.items()} == {n: v.shape for n, v in trace.items()}
    for name in {split(name)[1]: name for name in reversed(found)}.values():
        length = float(mx.linalg.norm(found[name]))

        def along_it(step, name=name, unit=found[name] / length):
            with edit(model, {name: lambda value, _: value + step * unit}):
                return metric(model(TOKENS))

        assert slope(along_it, 0) == pytest.approx(length, rel=0.01), name


def through_edit(model, x):
    with edit(model, {"layers.0.attn.heads": lambda value, _: x * value}):
        return metric(model(TOKENS))


def through_a_scale(model, x):
    with steer(model, VECTOR, x - 1, at="both"):
        return metric(model(TOKENS))


def through_a_direction(model, x):
    with steer(model, {1: VECTOR + x}):
        return metric(model(TOKENS))


def through_an_added_vector(model, x):
    with steer(model, (x - 1) * VECTOR / 10, add=True, positions=[2, 8]):
        return metric(model(TOKENS))


def through_record(model, x):
    with record(model, "layers.1.ffn.output") as trace:
        through_edit(model, x)
    return trace["layers.1.ffn.output"][0, -1] @ VECTOR


WAYS = [through_edit, through_a_scale, through_a_direction, through_an_added_vector, through_record]


@pytest.mark.parametrize("way", WAYS)
def test_mx_grad_is_true_on_every_backend(model, way, kernels, monkeypatch):
    want = slope(lambda x: way(model, x), 1.0)
    assert abs(want) > 0.01
    for backend in (model.backend, kernels):
        monkeypatch.setattr(model, "backend", backend)
        got = mx.grad(lambda x: way(model, x))(mx.array(1.0))
        assert float(got) == pytest.approx(want, rel=0.01)


def test_gradients_pass_straight_through_the_rounding_of_rows(model):
    rounded, name = small_model(round_trips=True), "layers.0.attn.input"
    got, want = (gradients(each, TOKENS, metric, name)[name] for each in (rounded, model))
    assert mx.linalg.norm(got - want) < 0.2 * mx.linalg.norm(want)


@pytest.mark.parametrize("read", ["logits", "trace"])
def test_a_gradient_through_a_cache_says_what_to_do(read):
    model = small_model(round_trips=True)

    def loss(x):
        with edit(model, {"embed": lambda v, _: x * v}), record(model, "*.streams") as trace:
            logits = model(TOKENS, model.make_cache())
        return metric(logits) if read == "logits" else trace["layers.2.streams"].sum()

    with pytest.raises(Error, match="with no cache"):
        mx.grad(loss)(mx.array(1.0))


def test_a_compiled_gradient_on_the_kernels_says_what_to_do(model, monkeypatch):
    monkeypatch.setattr(model, "backend", References())

    def loss(x, tokens):
        with edit(model, {"embed": lambda v, _: x * v}):
            return metric(model(tokens))

    with pytest.raises(Error, match=r"model\.train\(\)"):
        mx.compile(mx.grad(loss))(mx.array(1.0), TOKENS)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: gradients(m, TOKENS, metric), "Say where"),
        (lambda m: gradients(m, TOKENS, metric, "*.ffn.experts"), "no gradient"),
        (lambda m: gradients(m, TOKENS, metric, "*.attn.shares"), "only a view"),
        (lambda m: gradients(m, TOKENS, lambda x: x[0, -1], "embed"), r"one number.*\[64\]"),
        (lambda m: gradients(m, TOKENS, lambda x: metric(x).item(), "embed"), "one number"),
        (lambda m: mx.grad(lambda _: find_directions(m, None, [[1]], [[2]]))(VECTOR), "outside"),
        (lambda m: mx.compile(lambda x: through_a_scale(m, x))(mx.array(1.0)), "mx.compile"),
        (lambda m: mx.compile(lambda x: through_a_direction(m, x))(mx.array(1.0)), "mx.compile"),
    ],
)
def test_mistakes_are_refused_with_a_next_step(model, call, message):
    with pytest.raises(Error, match=message):
        call(model)
    assert not model.hooks.salt
