"""What the tests of `Session` share."""

import mlx.core as mx

from dsv4_mlx.engine.sampler import Sampler


def reply_to(session, prompt, count, **options):
    pieces = session.stream(prompt, max_tokens=count, **options)
    return [token for piece in pieces for token in piece.tokens]


def cold(model, prompt, reply):
    """The greedy token at each place of `reply`, from one pass with no cache."""
    return model(mx.array([prompt + reply[:-1]]))[0, len(prompt) - 1 :].argmax(-1).tolist()


def say(monkeypatch, tokens):
    """Make the next reply `tokens`, whatever the logits."""
    script = iter(tokens)
    monkeypatch.setattr(Sampler, "pick", lambda *_: mx.array([[next(script, 0)]], mx.int32))
