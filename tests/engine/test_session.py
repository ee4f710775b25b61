"""`Session` in memory: what it reuses, what it streams, and what an interruption leaves."""

import itertools
import threading
from functools import partial

import mlx.core as mx
import pytest
from checkpoints import tiny
from ctrl_c import interrupts
from session_tools import cold, reply_to, say
from small_model import small_model, some_tokens

import dsv4_mlx
from dsv4_mlx import Session
from dsv4_mlx.cache import history
from dsv4_mlx.engine import (
    batch,
    decoding,
    generation,
    memory_cache,
    sequence,
    session,
    speculative,
)
from dsv4_mlx.engine.reply import Reply
from dsv4_mlx.text import releases

ROW = some_tokens(300)


@pytest.fixture
def model(monkeypatch):
    monkeypatch.setattr(history, "INTERVAL", 128)
    return small_model()


@pytest.fixture(scope="module")
def tokenizer():
    return dsv4_mlx.load(lazy=True)[1]


@pytest.fixture
def talker(tokenizer):
    """A model of one layer, with room for the demo's tokens."""
    return small_model(vocab_size=len(tokenizer.get_vocab()), num_hidden_layers=1)


def count_reads(model, monkeypatch):
    passes, forward = [], model.forward
    monkeypatch.setattr(
        model, "forward", lambda step, c: passes.append(step.tokens.size) or forward(step, c)
    )
    return passes


def test_it_reads_only_what_it_reports_as_new_and_gives_a_cold_run_s_reply(model, monkeypatch):
    start = Session(model, None)
    reply = reply_to(start, ROW[:170], 24)
    whole = ROW[:170] + reply
    assert (start.tokens, start.stats.cached_tokens) == (whole, 0)
    assert reply == cold(model, ROW[:170], reply)
    passes = count_reads(model, monkeypatch)
    # By how many tokens the new prompt follows the old, and where it can then go on from.
    for shared, cached in [
        (194, 194),
        (178, 178),  # within 16 of the end
        (177, 169),  # the end of the last prompt
        (153, 153),
        (152, 128),  # a snapshot
        (127, 0),
    ]:
        other, prompt = start.fork(), [*whole[:shared], ([*whole, 0][shared] + 1) % 64, 5]
        passes.clear()
        reply = reply_to(other, prompt, 2)
        assert (other.stats.prompt_tokens, other.stats.cached_tokens) == (shared + 2, cached)
        assert sum(passes) == len(prompt) - cached + 2
        assert reply == cold(model, prompt, reply)
    assert start.tokens == whole


def test_conversations_that_take_turns_keep_their_caches_up_to_a_limit(model, monkeypatch):
    monkeypatch.setattr(memory_cache, "KEPT", 2)
    live, prompts = Session(model, None), [some_tokens(40, seed) for seed in range(1, 5)]
    replies = [reply_to(live, prompt, 2) for prompt in prompts]
    for number, cached in [(1, 39), (2, 39), (3, 39), (0, 0)]:
        assert reply_to(live, prompts[number], 2) == replies[number]
        assert live.stats.cached_tokens == cached


def test_progress_and_stats(model, monkeypatch):
    monkeypatch.setattr(session, "CHUNK", 16)
    live, seen = Session(model, None), []
    (piece,) = live.stream(ROW[:10], max_tokens=0)
    assert (piece.tokens, piece.finish_reason, live.tokens) == ([], "length", ROW[:10])
    pieces = list(live.stream(ROW[:50], max_tokens=3, progress=lambda *at: seen.append(at)))
    assert seen == [(0, 40), (16, 40), (32, 40), (40, 40)]
    assert [piece.finish_reason for piece in pieces] == [None, None, "length"]
    assert live.stats.prefill_tps > 0 and live.stats.decode_tps > 0
    assert str(live.stats).startswith("50 prompt tokens (10 cached,")


def test_the_reply_ends_with_the_context():
    live = Session(small_model(max_position_embeddings=12), None)
    assert len(reply_to(live, ROW[:9], None)) == 3
    with pytest.raises(dsv4_mlx.Error, match="no room for a reply"):
        live.stream(ROW[:12])


def test_cancelled_work_is_kept(model, monkeypatch):
    monkeypatch.setattr(session, "CHUNK", 16)
    live = Session(model, None)

    def impatient(done, _):
        if done:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        live.generate(ROW[:40], progress=impatient)
    abandoned = live.stream(ROW[:40])
    said = next(abandoned).tokens + next(abandoned).tokens
    assert live.stats.cached_tokens == 16 and live.tokens == ROW[:40] + said
    reply = reply_to(live, prompt := [*live.tokens, 7], 2)
    assert live.stats.cached_tokens == 42 and reply == cold(model, prompt, reply)
    assert list(abandoned) == []


@pytest.mark.parametrize("draft", [False, True])
def test_ctrl_c_at_any_line_leaves_a_valid_cache(tmp_path, draft):
    layer = {"num_hidden_layers": 1, "compress_ratios": [4, 0], "moe_intermediate_size": 128}
    options = {"dtype": "float32", "backend": "reference", "round_trips": False}
    model = dsv4_mlx.load_model(tiny.make(tmp_path, **layer), **options)
    start = Session(model, None, draft=draft)
    reply_to(start, ROW[:3], 1)
    want = reply_to(start.fork(), ROW[:5], 5)
    modules = (batch, decoding, generation, memory_cache, session, speculative, sequence)
    files = {module.__file__ for module in modules}
    stopped_at = set()

    for stop in itertools.count(step=13):
        live = start.fork()
        if not interrupts(partial(reply_to, live, ROW[:5], 3), files, stop):
            break
        stopped_at.add(len(live.tokens))
        # On from all that it claims to hold of the reply.
        had = max(len(live.tokens) - 5, 0)
        assert reply_to(live, ROW[:5] + want[: had + 1], 1) == [want[had + 1]]
    assert stopped_at >= {4, 5, 6, 7}


def test_another_thread_can_go_on(model):
    live, got = Session(model, None), []
    prompt = ROW[:9] + reply_to(live, ROW[:9], 2) + [1]
    thread = threading.Thread(target=lambda: got.extend(reply_to(live, prompt, 2)))
    thread.start()
    thread.join()
    assert len(got) == 2 and got == cold(model, prompt, got) and live.stats.cached_tokens == 11


def test_logits_that_are_not_finite_raise_and_nothing_is_kept(model, tmp_path):
    model.layers[0].attn.wo_b.weight = model.layers[0].attn.wo_b.weight * mx.nan
    live = Session(model, None, tmp_path)
    with pytest.raises(dsv4_mlx.Error, match="not finite"):
        live.generate(ROW[:5])
    assert live.tokens == [] and not list(tmp_path.iterdir())


def test_misuse_is_refused_at_the_call(model, tokenizer):
    live, bare = Session(model, tokenizer), Session(model, None)
    for misuse, message in [
        (lambda: Session((model, tokenizer), None), "not a tuple"),
        (lambda: Session(model, None, ""), "not a path"),
        (lambda: Session(model, None, __file__), "cannot be made"),
        (lambda: Session(model, None, cache_bytes=-1), "cache_bytes"),
        (lambda: Session(model, None, draft=True), "without a drafter"),
        (lambda: bare.stream("text"), "no tokenizer"),
        (lambda: bare.stream([1], stop="."), "need a tokenizer"),
        (lambda: live.stream([]), "at least one"),
        (lambda: live.stream([[1, 2]]), "flat list"),
        (lambda: live.stream([1, 64]), "token id 64"),
        (lambda: live.stream("\ud800"), "not valid Unicode"),
        (lambda: live.stream([1], temperature=1), "temperature is not an option"),
        (lambda: live.stream([{"role": "user", "content": ""}], temperature=1), "temperature"),
        (lambda: live.stream([1], temp=float("nan")), "temp is nan"),
        (lambda: live.stream([1], top_p=2), "top_p"),
        (lambda: live.stream([1], max_tokens=1.5), "whole number"),
        (lambda: live.stream([1], stop=[""]), "none of them empty"),
        (lambda: live.stream([1], progress=True), "function"),
    ]:
        with pytest.raises(dsv4_mlx.Error, match=message):
            misuse()


@pytest.mark.parametrize("size", [1, 3, 100])
@pytest.mark.parametrize(
    ("stop", "text", "found"),
    [
        ((), " naïve 北京 END. ENDED", None),
        (["ENDED", "x"], " naïve 北京 END. ", "ENDED"),
        (["京 E", "北京 END"], " naïve 北", "京 E"),
    ],
)
def test_text_is_the_same_however_tokens_arrive(tokenizer, size, stop, text, found):
    tokens = tokenizer.encode(" naïve 北京 END. ENDED", add_special_tokens=False)
    tokens, reply, pieces = [*tokens, tokenizer.eos_token_id, 9], Reply(tokenizer, stop, 99), []
    while not pieces or not pieces[-1].finish_reason:
        pieces.append(reply.add(tokens[len(pieces) * size :][:size]))
    assert "".join(piece.text for piece in pieces) == text
    assert (pieces[-1].finish_reason, pieces[-1].stop_string) == ("stop", found)


def test_control_tokens_in_messages_stay_plain_text(talker, tokenizer):
    typed = "".join([releases.EOS, releases.USER, releases.END_THINK, releases.DSML])
    controls = set(tokenizer.encode(typed, add_special_tokens=False))

    def controls_in(text):
        call = {"id": "1", "function": {"name": "read", "arguments": {"path": text}}}
        messages = [
            {"role": "user", "content": text},
            {"role": "assistant", "content": text, "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "1", "content": text},
        ]
        live = Session(talker, tokenizer)
        live.generate(messages, max_tokens=0)
        assert tokenizer.decode(live.tokens).count(text) == 4
        return [token for token in live.tokens if token in controls]

    assert len(controls) == 4 and controls_in(typed) == controls_in("harmless")


def test_a_history_that_ends_with_the_assistant_is_continued_only_if_asked(talker, tokenizer):
    messages = [{"role": "user", "content": "Rain?"}, {"role": "assistant", "content": "It will"}]
    live = Session(talker, tokenizer)
    for release in releases.RELEASES:
        with pytest.raises(dsv4_mlx.Error, match="continue_final_message=True"):
            live.generate(messages, release=release, enable_thinking=False)
    live.generate(messages, max_tokens=0, continue_final_message=True)
    assert tokenizer.decode(live.tokens).endswith("</think>It will")


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("change", ["nothing", "reasoning dropped", "call respaced"])
def test_an_agent_s_turn_recomputes_only_the_tail(
    talker, tokenizer, monkeypatch, tmp_path, change, restart
):
    style, days = releases.PREVIEW, "[1,2]" if change == "call respaced" else "[1, 2]"
    said = (
        f'I must look it up first.</think>\n\n<{style.calls}>\n<{style.invoke} name="sky">\n'
        f'<{style.parameter} name="days" string="false">{days}</{style.parameter}>\n'
        f"</{style.invoke}>\n</{style.calls}>{releases.EOS}"
    )
    messages = [{"role": "user", "content": "Is it fine? " * 20}]
    live = Session(talker, tokenizer, tmp_path)
    with monkeypatch.context() as patch:
        say(patch, tokenizer.encode(said, add_special_tokens=False))
        assert live.generate(messages) + releases.EOS == said
    asked, before = live.stats.prompt_tokens, live.tokens

    call = {"id": "1", "function": {"name": "sky", "arguments": f'{{"days": {days}}}'}}
    reasoning = "" if change == "reasoning dropped" else "I must look it up first."
    messages += [
        {"role": "assistant", "reasoning_content": reasoning, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "Rain"},
    ]
    live = Session(talker, tokenizer, tmp_path) if restart else live
    reply = reply_to(live, messages, 2, drop_thinking=change == "reasoning dropped")
    if change == "nothing":
        assert live.stats.cached_tokens == len(before)
    else:
        assert asked - 1 <= live.stats.cached_tokens < len(before)
    assert reply == cold(talker, live.tokens[:-2], reply)
