"""Drafters give the reference's guesses, and never change what is generated."""

import json
from collections import Counter

import mlx.core as mx
import numpy as np
import pytest
from session_tools import cold, reply_to
from small_model import small_model, small_model_41, some_tokens, worst

import dsv4_mlx
from dsv4_mlx import cache as caches
from dsv4_mlx.cache import Step
from dsv4_mlx.checkpoint import drafters
from dsv4_mlx.engine.draft_length import DraftLength
from dsv4_mlx.engine.sampler import Sampler
from dsv4_mlx.models.drafter import Draft

BLOCK = 5


def errors(got, want):
    return np.linalg.norm(got - want, axis=-1) / np.linalg.norm(want, axis=-1)


def drafts_of(case, round_trips, backend=None):
    model = dsv4_mlx.load_model(case.folder, dtype=mx.float32, round_trips=round_trips)
    drafter, tokens = drafters.own(model), mx.array(case.arrays["tokens"])[None]
    features = model.read(tokens, hidden_layers=drafter.hidden_layers)[1]
    cache, read = drafter.make_cache(model), 0
    model.backend, found = backend or model.backend, []
    for position in case.arrays["draft_positions"].tolist():
        step = Step.at(
            model.backend, tokens[:, read + 1 : position + 2], [read], [position + 1 - read]
        )
        part, read = features[:, read : position + 1], position + 1
        found.append(drafter.draft(model, part, step, cache, lambda x, _: x.argmax(axis=-1)))
    return Draft(*(np.array(mx.concatenate(list(each))) for each in zip(*found, strict=True)))


@pytest.mark.parametrize("on_kernels", [False, True])
@pytest.mark.parametrize("name", ["flash_dspark", "v41-text"])
def test_dspark_goldens(golden, name, on_kernels, request):
    case = golden(name)
    got = drafts_of(case, False, request.getfixturevalue("kernels") if on_kernels else None)
    error = errors(got.logits, case.arrays["draft_logits_unrounded"])
    assert np.percentile(error, 100 if name == "flash_dspark" else 50) <= 1e-4
    assert np.array_equal(got.tokens, case.arrays["draft_tokens_unrounded"])
    assert np.median(np.abs(got.confidence - case.arrays["draft_confidence_unrounded"])) <= 1e-3


def test_dspark_goldens_with_round_trips(golden):
    case = golden("flash_dspark")
    assert np.median(errors(drafts_of(case, True).logits, case.arrays["draft_logits"])) <= 1e-3


class Scripted:
    """Knows the true sequence, and gets as many of each block right as `counts` says."""

    hidden_layers = ()

    def __init__(self, session, truth, counts):
        self.session, self.truth, self.counts, self.seen = session, truth, iter(counts), []

    def make_cache(self, model):
        return []

    def draft(self, model, features, step, cache, pick):
        at, right = self.session._sequence.length + 1, next(self.counts)
        block = [t if n < right else (t + 1) % 64 for n, t in enumerate(self.truth[at:][:BLOCK])]
        self.seen.append((at, right))
        return Draft(mx.array([block], mx.int32), mx.zeros(0))


@pytest.mark.parametrize("make", [small_model, small_model_41], ids=["v4", "v41"])
@pytest.mark.parametrize("at", range(122, 130))
@pytest.mark.slow("12[2-59]-v41")
def test_every_accept_count_at_every_alignment(make, at, monkeypatch):
    """The first block starts at each position from 122 to 129, so across every kind of edge."""
    monkeypatch.setattr(DraftLength, "worth", lambda *_: BLOCK)
    model, prompt = make(), some_tokens(at - 1)
    start = dsv4_mlx.Session(model, None)
    reply_to(start, prompt, 0)
    plain = start.fork()
    truth = prompt + reply_to(plain, prompt, 8) + some_tokens(BLOCK)
    want = np.array(model(mx.array([truth])))
    for right in range(BLOCK + 1):
        session = start.fork()
        session._drafter = Scripted(session, truth, [right, *[2] * 9])
        assert reply_to(session, prompt, 8) == truth[at - 1 :][:8]
        assert session._drafter.seen[0] == (at, right) and session.stats.accepted >= right
        ours, theirs = (caches.to_arrays(each._sequence.cache)[0] for each in (session, plain))
        for name in (name for name in theirs if name.endswith(("rows", "keys"))):
            if "open" not in name:
                assert np.allclose(ours[name], theirs[name], atol=1e-4), name
        following = model(mx.array([truth[at + 7 :][:4]]), session._sequence.cache)
        assert worst(following, want[:, at + 7 : at + 11]) < 1e-4


@pytest.mark.parametrize("options", [{}, {"temp": 1.0, "top_p": 0.9, "seed": 5}])
@pytest.mark.parametrize("name", ["flash", "flash_dspark", "v41-text"])
def test_a_checkpoint_s_own_head_changes_no_token(golden, name, options):
    model = dsv4_mlx.load_model(golden(name).folder, round_trips=False)
    prompt, drafting = some_tokens(150 if options else 9), dsv4_mlx.Session(model, None, draft=True)
    reply = reply_to(drafting, prompt, 8, **options)
    assert drafting.stats.drafted > 0 and "drafts accepted" in str(drafting.stats)
    assert reply == reply_to(dsv4_mlx.Session(model, None, draft=False), prompt, 8, **options)


def test_the_demo_s_head_is_mostly_right():
    session, drafted, accepted = dsv4_mlx.Session(*dsv4_mlx.load()), 0, 0
    for prompt in (
        "It was a fine morning, and",
        "The letter came on Tuesday, and",
        '"I cannot believe it," said',
        "When the carriage stopped at the door,",
    ):
        session.generate(prompt, max_tokens=40)
        drafted, accepted = drafted + session.stats.drafted, accepted + session.stats.accepted
    assert accepted > 0.5 * drafted > 4 * 8


def test_sampling_has_the_model_s_distribution():
    chances, draws = np.array([0.5, 0.25, 0.15, 0.1]), 4000
    logits = mx.broadcast_to(mx.log(mx.array(chances)), (1, draws, 4))
    for sampler, weights in [
        (Sampler(temp=1.0), chances),
        (Sampler(temp=0.5, top_k=3), chances**2 * [1, 1, 1, 0]),
        (Sampler(temp=1.0, top_p=0.7), chances * [1, 1, 0, 0]),
    ]:
        counts = Counter(sampler.pick(logits, 0)[0].tolist())
        assert np.allclose(
            [counts[n] / draws for n in range(4)], weights / weights.sum(), atol=0.025
        )


# Wrong rounds lose 0.4 steps each: 8 use up the credit, and 4 follow each of two pauses.
@pytest.mark.parametrize(("right", "least", "most"), [(0, 16, 16), (BLOCK, 20, 60)])
def test_it_backs_off_only_from_a_poor_drafter(right, least, most):
    model, prompt = small_model(), some_tokens(5)
    session = dsv4_mlx.Session(model, None)
    truth = prompt + reply_to(session.fork(), prompt, 130)
    session._drafter, session._lookup = Scripted(session, truth, [right] * 120), False
    reply = reply_to(session, prompt, 120)
    assert reply == cold(model, prompt, reply)
    assert least <= len(session._drafter.seen) <= most


def drafter_gguf(case, path, metadata):
    """The checkpoint's own head, dequantised, under ds4's names."""
    from gguf import GGUFWriter

    from dsv4_mlx.checkpoint import build, names
    from dsv4_mlx.checkpoint.checkpoint import open_checkpoint
    from dsv4_mlx.checkpoint.folder import Folder
    from dsv4_mlx.checkpoint.matching import match
    from dsv4_mlx.checkpoint.slots import slots_of
    from dsv4_mlx.checkpoint.tensors import from_disk

    checkpoint = open_checkpoint(Folder(case.folder))
    model, entries = build.skeleton(checkpoint)
    if not model.mtp:
        groups = {path: held for path, held in checkpoint.groups.items() if path[:4] == "mtp."}
        head = drafters._dspark(checkpoint.metadata, checkpoint.config, 3)
        entries = match(groups, slots_of(head), checkpoint.config)
    writer, theirs = GGUFWriter(path, metadata.pop("")), {v: k for k, v in names._GGUF.items()}
    for key, value in metadata.items():
        (writer.add_array if isinstance(value, list) else writer.add_uint32)(key, value)
    for entry in (entry for entry in entries if entry.slot.path.startswith("mtp.")):
        _, stage, rest = entry.slot.path.split(".", 2)
        name = theirs.get(rest, rest.replace(".", "_") if rest.startswith("hc_") else rest)
        values = entry.read(from_disk(case.folder), build.require_now).dequantize()
        values = values.flatten(0, 1) if rest == "attn.wo_a" else values
        writer.add_tensor(
            f"mtp.{stage}.{name}{'' if 'bias' in name else '.weight'}", np.array(values)
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("name", ["flash", "flash_dspark"])
def test_a_drafter_from_a_gguf_guesses_as_the_checkpoint_s_own(golden, name, tmp_path):
    case, metadata = golden(name), {"": "deepseek4_mtp_support"}
    if name == "flash_dspark":
        config = json.loads((case.folder / "config.json").read_text())
        keys = ("block_size", "noise_token_id", "markov_rank", "target_layer_ids")
        metadata = {"": "deepseek4-dspark"} | {f"dspark.{k}": config[f"dspark_{k}"] for k in keys}
    path = drafter_gguf(case, tmp_path / "draft.gguf", metadata)
    model, tokens = dsv4_mlx.load_model(case.folder, round_trips=False), mx.array([some_tokens(9)])
    logits = []
    for drafter in (drafters.own(model), dsv4_mlx.Session(model, None, draft=path)._drafter):
        step = Step.at(model.backend, tokens[:, 1:], [0], [8])
        hidden = model.read(tokens[:, :-1], hidden_layers=drafter.hidden_layers)[1]
        arguments = hidden, step, drafter.make_cache(model)
        logits.append(drafter.draft(model, *arguments, lambda x, _: x.argmax(axis=-1)).logits)
    assert worst(*logits) < 1e-4
    with pytest.raises(dsv4_mlx.Error, match="does not fit this model"):
        dsv4_mlx.Session(small_model(), None, draft=path)


def test_insisting_on_a_head_that_is_not_there():
    with pytest.raises(dsv4_mlx.Error, match="without a drafter"):
        dsv4_mlx.Session(small_model(), None, draft=True)
