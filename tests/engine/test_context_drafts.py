"""Drafts from the context save passes where text repeats, and never change what is generated."""

import random
from types import SimpleNamespace
from unittest.mock import Mock

import mlx.core as mx
import pytest
from session_tools import cold, reply_to
from small_model import small_model, small_model_41, some_tokens, worst

import dsv4_mlx
from dsv4_mlx import Session
from dsv4_mlx.engine import context_drafts
from dsv4_mlx.engine.constraint import Constraint
from dsv4_mlx.engine.context_drafts import Lookup
from dsv4_mlx.engine.draft_length import MOST_DRAFTS
from dsv4_mlx.engine.picker import Picker
from dsv4_mlx.engine.sampler import Sampler

TEXT = random.Random(0).sample(range(64), 64)
"""No token comes twice."""


def shallow(**settings):
    return small_model(num_hidden_layers=1, compress_ratios=[0, 0], **settings)


def dictate(monkeypatch, tokens):
    """Make the token at each position that of `tokens`, whatever the logits."""

    def pick(self, logits, position):
        return mx.array([[*tokens[position:], *[0] * 16][: logits.shape[1]]], mx.int32)

    monkeypatch.setattr(Sampler, "pick", pick)


def passes_of(session, prompt, reply, monkeypatch):
    """How many tokens each pass gives, on the way to that reply."""
    dictate(monkeypatch, prompt + reply)
    pieces = [piece.tokens for piece in session.stream(prompt, max_tokens=len(reply))]
    assert [token for piece in pieces for token in piece] == reply
    return [len(piece) for piece in pieces]


def generation_of(session, prompt, count, **picking):
    encoded = session._encode(prompt, {})
    return session._generation(encoded, Picker(encoded.tokens, Sampler(), **picking), count, ())


def match_before(tokens, source):
    pairs = zip(tokens[:source][::-1], tokens[::-1], strict=False)
    return next((n for n, (a, b) in enumerate(pairs) if a != b), source)


@pytest.mark.parametrize("seed", range(6))
def test_the_lookup_finds_the_longest_and_latest_match(seed):
    rng, lookup, tokens = random.Random(seed), Lookup(), []
    lookup.extend([])
    assert not lookup.matched
    while len(tokens) < 120:
        new = rng.choices(range(2 + seed), k=rng.choice([1, 1, 5]))
        tokens += new
        lookup.extend(new)
        matches = ((match_before(tokens, at), at) for at in range(1, len(tokens)))
        matched, source = max(matches, default=(0, 0))
        assert lookup.matched == (matched if matched > 1 else 0)
        if lookup.matched:
            assert lookup.following(9) == (tokens[source:] * 9)[:9]


def test_a_long_sequence_is_searched_only_near_its_end():
    lookup = Lookup()
    lookup.extend([1, 2, 3, 4, *[0] * 200_000, 2, 3, 5, 1, 2, 3])
    assert (lookup.matched, lookup.following(2)) == (2, [5, 1])


def test_the_lookup_takes_any_id_of_a_real_vocabulary():
    lookup, tokens = Lookup(), [0, 255, 0xD800, 0xDC00, 0xFFFF, 129_279]
    lookup.extend([*tokens, 0x10000, *tokens[2:4]])
    assert (lookup.matched, lookup.following(3)) == (2, [0xFFFF, 129_279, 0x10000])


@pytest.mark.parametrize(
    ("make", "start", "right"),
    [(small_model, 113, 0), (small_model, 121, 9), (small_model_41, 116, 12)],
)
def test_rejected_drafts_leave_no_trace(make, start, right, monkeypatch):
    """One pass of 16 tokens crosses the end of a window and of a group of 128."""
    model, prompt = make(), some_tokens(start)
    session, options = Session(model, None), {"temp": 1.0, "seed": start}
    reply_to(session, prompt, 0)
    plain = session.fork()
    plain._lookup = False
    truth = prompt + reply_to(plain, prompt, 18, **options)

    class Knowing(Lookup):
        def extend(self, tokens):
            self.length += len(tokens)
            self.matched = 64 * (self.length <= start + 2)

        def following(self, count):
            places = range(self.length, self.length + count)
            return [(truth[at] + (at >= start + 2 + right)) % 64 for at in places]

    monkeypatch.setattr(context_drafts, "Lookup", Knowing)
    assert prompt + reply_to(session, prompt, 18, **options) == truth
    assert (session.stats.drafted, session.stats.accepted) == (MOST_DRAFTS, right)
    ours, theirs = (model(mx.array([[1, 2, 3]]), each._sequence.cache) for each in (session, plain))
    assert worst(ours, theirs) < 1e-4


@pytest.mark.parametrize(("head", "draft"), [(False, "auto"), (True, "auto"), (True, "context")])
def test_a_copy_with_an_edit_takes_under_half_the_passes(head, draft, monkeypatch):
    session = Session(shallow(mtp=head), None, draft=draft)
    assert (session._drafter is not None) == (head and draft == "auto")
    passes = passes_of(session, TEXT, [*TEXT[:54], TEXT[0], *TEXT[55:]], monkeypatch)
    assert len(passes) < len(TEXT) / 2 and max(passes) == MOST_DRAFTS + 1


@pytest.mark.parametrize(
    ("draft", "streamed", "passes"), [(False, False, 8), ("auto", True, 8), ("context", True, 3)]
)
def test_when_the_context_is_left_out(draft, streamed, passes, monkeypatch):
    model = shallow()
    model.streaming = Mock(digest="") if streamed else None
    session = Session(model, None, draft=draft)
    model.streaming = None
    assert len(passes_of(session, [1, 2] * 20, [1, 2] * 4, monkeypatch)) == passes


def test_it_pauses_for_longer_each_time_that_its_drafts_fail(monkeypatch):
    failures = []

    def pick(self, logits, position):
        """Two tokens in turn, except wherever that is drafted."""
        if logits.shape[1] == 1:
            return mx.array([[position % 2]])
        failures.append(position)
        return mx.full(logits.shape[:2], 1 + len(failures))

    monkeypatch.setattr(Sampler, "pick", pick)
    reply_to(Session(shallow(), None), [0, 1] * 40, 80)
    first, second, third = failures
    assert second - first > 16 and third - second > 32


def test_drafts_stay_inside_the_model_s_context(monkeypatch):
    session = Session(shallow(max_position_embeddings=64), None)
    assert max(passes_of(session, [1, 2] * 17, [1, 2] * 15, monkeypatch)) == MOST_DRAFTS + 1
    assert len(session.tokens) == 64


def test_a_reply_drafts_before_and_after_sharing_a_batch():
    session, prompt = Session(shallow(), None), [1, 2, 3] * 20
    cycle = [lambda seen, logits: logits + 1e4 * (mx.arange(64) == len(seen) % 3 + 1)]
    long, short = (generation_of(session, prompt, n, processors=cycle) for n in (60, 6))
    scheduler = session._scheduler(2)
    scheduler.add(long)
    while not long.stats.drafted:
        scheduler.step()
    scheduler.add(short)
    while not long.finished:
        scheduler.step()
    assert long.tokens == prompt * 2 and short.tokens == prompt + prompt[:6]
    assert long.stats.accepted > 2 * MOST_DRAFTS and not short.stats.drafted


def test_drafts_do_not_run_past_a_reasoning_budget(monkeypatch):
    def pick(self, logits, position):
        cycle = (position + mx.arange(logits.shape[1])[None]) % 2
        return mx.where(mx.isinf(logits[..., 0]), 9, cycle)

    monkeypatch.setattr(Sampler, "pick", pick)
    ids = SimpleNamespace(token_to_id=lambda _: 9)
    tokenizer = SimpleNamespace(backend_tokenizer=ids, eos_token_ids=[])
    session = Session(shallow(), None)
    budget = Constraint(tokenizer, None, True, 2 + MOST_DRAFTS)
    generation = generation_of(session, [0, 1] * 40, 20, constraint=budget)
    scheduler = session._scheduler(1)
    scheduler.add(generation)
    while not generation.finished:
        scheduler.step()
    assert generation.stats.accepted >= MOST_DRAFTS and generation.tokens.index(9) == 80 + 17


def test_the_demo_repeats_itself_in_under_half_the_passes():
    model, tokenizer = dsv4_mlx.load()
    prompt = tokenizer.encode(" ".join(["I am sure you will be very glad to see you."] * 3))
    pieces = list(Session(model, tokenizer, draft="context").stream(prompt, max_tokens=24))
    reply = [token for piece in pieces for token in piece.tokens]
    assert len(pieces) < len(reply) / 2 and reply == cold(model, prompt, reply)
