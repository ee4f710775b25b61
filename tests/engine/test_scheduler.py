"""Generations in a changing batch say what they would say alone, and share what they read."""

from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import pytest
import streamed
from session_tools import reply_to
from small_model import References, one_layer_model, small_model, small_model_41, some_tokens

from dsv4_mlx import Session
from dsv4_mlx.engine import scheduler as scheduling
from dsv4_mlx.engine.draft_length import DraftLength
from dsv4_mlx.engine.picker import BadLogits, Picker
from dsv4_mlx.engine.sampler import Sampler
from dsv4_mlx.models.drafter import Draft


def generation_of(session, prompt, count, processors=(), score_prompt=False, **sampling):
    encoded = session._encode(prompt, {})
    picker = Picker(encoded.tokens, Sampler(**sampling), None, processors, None, 0)
    return session._generation(encoded, picker, count, (), score_prompt)


def said(generation):
    assert generation.finished and generation.error is None
    return [token for piece in generation.pieces for token in piece.tokens]


def run(scheduler, arrivals):
    """`arrivals` maps a step to the generations that come just before it."""
    everyone, step, widest = [g for some in arrivals.values() for g in some], 0, 0
    while not all(generation.finished for generation in everyone):
        for generation in arrivals.get(step, ()):
            scheduler.add(generation)
        scheduler.step()
        step, widest = step + 1, max(widest, len(scheduler._loop.generations))
    return widest


def alone(model, prompt, count, **sampling):
    return reply_to(Session(model, None, draft=False), prompt, count, **sampling)


@pytest.fixture(autouse=True)
def _slices_do_not_depend_on_the_clock(monkeypatch):
    monkeypatch.setattr(scheduling, "SLICE_SECONDS", 1e-9)


def both_ratios():
    return small_model(num_hidden_layers=2, compress_ratios=[4, 128])


class Knowing:
    """A drafter that knows each generation's reply, and gets from none to three tokens right."""

    hidden_layers = ()

    def __init__(self):
        self.truths = []

    def make_cache(self, model):
        return []

    def draft(self, model, features, step, cache, pick):
        end, seen = step.tokens[0, -3:].tolist(), step.tokens.size
        for truth, start in self.truths:
            for at in range(start, len(truth)):
                if truth[at - len(end) : at] == end:
                    block = [*truth[at:], 0, 0, 0][:3]
                    block = [t + (n >= (at + seen) % 4) for n, t in enumerate(block)]
                    return Draft(mx.array([block], mx.int32) % 64, mx.zeros(0))
        return Draft(mx.zeros((1, 3), mx.int32), mx.zeros(0))


@pytest.mark.parametrize(
    ("make", "drafts", "compiled"),
    [(both_ratios, False, True), (both_ratios, True, False), (small_model_41, True, False)],
    ids=["v4-compiled", "v4-drafts", "v41-drafts"],
)
def test_replies_in_a_changing_batch_equal_their_solo_runs(make, drafts, compiled, monkeypatch):
    monkeypatch.setattr(DraftLength, "pause_after", lambda *_: 0)
    model, shared = make(), some_tokens(118)
    cases = {
        0: (shared, 22, {}),
        3: (some_tokens(1, 1), 9, {"temp": 1.0, "seed": 1}),
        5: (shared[:90] + some_tokens(33, 2), 14, {"temp": 1.0, "seed": 2}),
        6: (some_tokens(6, 3), 4, {"temp": 0.7, "top_p": 0.8, "seed": 3}),
        14: (some_tokens(11, 4), 12, {"temp": 1.0, "seed": 4}),
    }
    want = {at: alone(model, *case[:2], **case[2]) for at, case in cases.items()}
    session = Session(model, None)
    if drafts:
        session._drafter = Knowing()
        session._drafter.truths = [(c[0] + want[at], len(c[0])) for at, c in cases.items()]
    if compiled:
        model.backend = References()
    made = {at: generation_of(session, *case[:2], **case[2]) for at, case in cases.items()}
    assert run(session._scheduler(5), {at: [each] for at, each in made.items()}) >= 3
    assert {at: said(each) for at, each in made.items()} == want
    if drafts:
        stats = [each.stats for each in made.values()]
        assert 0 < sum(s.accepted for s in stats) < sum(s.drafted for s in stats)

    # What they left in the prefix cache is right too.
    following = cases[5][0] + want[5] + [7]
    assert reply_to(session, following, 3) == alone(model, following, 3)
    assert session.stats.cached_tokens >= len(following) - 2


def test_a_checkpoint_s_own_head_drafts_in_a_batch():
    model = one_layer_model(mtp=True)
    session, prompts = Session(model, None, draft=True), [some_tokens(9 + n, n) for n in range(3)]
    made = [generation_of(session, prompt, 6) for prompt in prompts]
    assert run(session._scheduler(3), {0: made}) >= 2
    assert [said(each) for each in made] == [alone(model, prompt, 6) for prompt in prompts]
    assert all(each.stats.drafted for each in made)


def test_a_batch_over_streamed_experts_says_what_the_resident_model_says(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    folder, prompts = streamed.release(tmp_path), [some_tokens(5 + n, n) for n in range(3)]
    session = Session(streamed.load(folder, slots=12), None, draft=False)
    made = [generation_of(session, p, 4, temp=1.0, seed=n) for n, p in enumerate(prompts)]
    assert run(session._scheduler(3), {0: made}) >= 2
    resident = streamed.load_model(folder)
    want = [alone(resident, p, 4, temp=1.0, seed=n) for n, p in enumerate(prompts)]
    assert [said(each) for each in made] == want


def test_a_prefix_that_three_bring_at_once_is_read_once(tmp_path):
    model, shared = one_layer_model(), some_tokens(200)
    session, prompts = Session(model, None, tmp_path), [shared + [n] * 5 for n in range(3)]
    made, scheduler = [generation_of(session, p, 3) for p in prompts], session._scheduler(3)
    run(scheduler, {0: made})
    scheduler.close()
    assert sum(each.stats.prompt_tokens - each.stats.cached_tokens for each in made) == 200 + 3 * 5
    assert [said(each) for each in made] == [alone(model, prompt, 3) for prompt in prompts]
    for prompt, generation in zip(prompts, made, strict=True):
        later = Session(model, None, tmp_path)
        reply_to(later, prompt + said(generation), 1)
        assert later.stats.cached_tokens >= len(prompt)


def test_a_long_prompt_is_read_between_the_steps_of_a_running_reply(monkeypatch):
    monkeypatch.setattr(scheduling, "_DECODE_SHARE", 1e6)
    session = Session(one_layer_model(), None)
    scheduler, running = session._scheduler(2), generation_of(session, [1, 2], 500)
    long, counts = generation_of(session, some_tokens(400), 1), []
    scheduler.add(running)
    scheduler.step()
    scheduler.add(long)
    while not long.finished and long.unread:
        counts.append((long.unread, len(running.tokens)))
        scheduler.step()
    unread = sorted({left for left, _ in counts})
    assert max(np.diff(unread)) <= 128 and counts[-1][1] >= len(unread) - 1


@pytest.mark.parametrize(
    ("fixed", "rate", "slices"),
    [(0.8, 2000, [128, 192, 256, 320]), (0, 150, [128, 192, 128, 128, 128, 128])],
)
def test_slices_grow_until_one_takes_too_long(fixed, rate, slices, monkeypatch):
    session, clock, counts = Session(one_layer_model(), None), SimpleNamespace(now=0.0), []
    scheduler, long = session._scheduler(2), generation_of(session, some_tokens(1500), 1)
    read = long.read_prompt

    def timed(count):
        counts.append(count)
        clock.now += fixed + count / rate
        read(count)

    monkeypatch.setattr(scheduling, "SLICE_SECONDS", 1)
    monkeypatch.setattr(scheduling, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    long.read_prompt = timed
    scheduler.add(long)
    scheduler.add(generation_of(session, some_tokens(3000, seed=1), 1))
    for _ in slices:
        scheduler._read(long)
    assert counts == slices


def test_one_that_fails_or_is_cancelled_harms_no_other():
    def faulty(tokens, logits):
        if len(tokens) > 6:
            raise ZeroDivisionError
        return logits

    model = one_layer_model()
    session, prompts = Session(model, None), [some_tokens(4, n) for n in range(4)]
    made = [generation_of(session, p, 12, [faulty] * (n == 0)) for n, p in enumerate(prompts)]
    scheduler = session._scheduler(4)
    for generation in made:
        scheduler.add(generation)
    while len(made[1].tokens) < 9:
        scheduler.step()
    scheduler.cancel(made[1])
    while not made[3].finished:
        scheduler.step()
    assert isinstance(made[0].error, ZeroDivisionError)
    assert [said(each) for each in made[2:]] == [alone(model, p, 12) for p in prompts[2:]]


def test_a_row_of_nan_reaches_no_other_row_nor_the_next_in_its_slot():
    model = one_layer_model()
    prompts = [[t for t in some_tokens(12, n) if t != 63] for n in range(3)]
    model.embed.weight[63] = mx.nan
    ban = [lambda _, logits: mx.where(mx.arange(64) == 63, -mx.inf, logits)]
    session = Session(model, None)
    made = [generation_of(session, p, 10, ban) for p in prompts]
    bad = generation_of(session, [63] * 40, 10)
    run(session._scheduler(4), {0: [*made[:2], bad], 9: made[2:]})
    assert isinstance(bad.error, BadLogits)
    want = [alone(model, prompt, 10, logits_processors=ban) for prompt in prompts]
    assert [said(each) for each in made] == want


def test_one_that_would_not_fit_in_memory_waits():
    session = Session(one_layer_model(), None)
    scheduler = session._scheduler(3)
    scheduler._budget = 2.5 * scheduling.cache_bytes(session.model, scheduling.room_for(100))
    assert scheduler.has_room(10**6)
    scheduler.add(generation_of(session, [1], 5))
    assert scheduler.has_room(100) and not scheduler.has_room(10**6)
    scheduler.add(generation_of(session, [2], 5))
    assert not scheduler.has_room(100)


@pytest.mark.parametrize("make", [small_model, small_model_41], ids=["v4", "v41"])
def test_a_prompt_s_log_probabilities_are_the_model_s(make):
    model, prompt = make(), some_tokens(150)
    session = Session(model, None)
    reply_to(session, prompt, 1)
    made = [generation_of(session, prompt[:n], 0, score_prompt=True) for n in (150, 80, 1)]
    run(session._scheduler(3), {0: made})
    logits = model(mx.array([prompt]))[0]
    want = np.array(logits - mx.logsumexp(logits, -1, keepdims=True))[np.arange(149), prompt[1:]]
    for generation in made:
        got = [each.logprob for each in generation.prompt_logprobs]
        assert np.allclose(got, want[: len(generation.tokens) - 1], atol=1e-3)
        assert len(got) == len(generation.tokens) - 1
