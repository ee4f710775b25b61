"""After `chat` or `serve` has started, no prompt needs a kernel that is not yet compiled."""

import mlx.core as mx
import pytest
from small_model import small_model, small_model_41, some_tokens

import dsv4_mlx
from dsv4_mlx.backend import Target, checks
from dsv4_mlx.backend.dry_run import DryRun
from dsv4_mlx.backend.tuning import TABLES
from dsv4_mlx.engine import generation, picker

MODELS = {
    "v4": lambda: small_model(True, mx.bfloat16),
    "drafting": lambda: small_model(True, mx.bfloat16, mtp=True),
    "v41": lambda: small_model_41(True, mx.bfloat16),
}


@pytest.mark.parametrize(
    ("name", "table"), [("v4", "cuda"), ("drafting", "metal"), ("v41", "metal")]
)
def test_later_prompts_use_only_variants_that_were_built(name, table, monkeypatch):
    model, built = MODELS[name](), set()
    model.backend = DryRun(Target("metal", TABLES[table]))
    monkeypatch.setattr(checks, "build", lambda _, op: built.add(op))
    for module in (generation, picker):
        # A dry run's logits are zeros, which would be refused.
        monkeypatch.setattr(module, "require_sound", lambda _: None)
    session = dsv4_mlx.Session(model, None)
    session._warm_up()
    assert not session.tokens
    for count in [*range(1, 21), 100, 5000]:
        session.generate(some_tokens(count, seed=count), max_tokens=5)
    for count in [1, 2, 7, 9, 100]:
        session.generate(session.tokens + some_tokens(count), max_tokens=5)
    assert len(built) > 20 and not set(model.backend.ops) - built
