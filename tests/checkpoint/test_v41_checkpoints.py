"""V4.1 through every door: convert, eval, mlx-lm, and images in a session."""

import io
import json
import shutil

import mlx.core as mx
import mlx_lm
import numpy as np
import PIL.Image
import pytest
from session_tools import reply_to
from small_model import small_model, worst

import dsv4_mlx
from dsv4_mlx import cache as caches
from dsv4_mlx.cli import main


@pytest.fixture(scope="module")
def case(golden):
    return golden("v41-text")


@pytest.fixture(scope="module")
def model(case):
    return dsv4_mlx.load_model(case.folder, dtype=mx.float32, round_trips=False)


@pytest.fixture(scope="module")
def tokens(case):
    return mx.array(case.arrays["tokens"][None, :24])


def test_a_missing_tokenizer_is_named(case, tmp_path):
    shutil.copytree(case.folder, tmp_path / "m", ignore=shutil.ignore_patterns("tokenizer.json"))
    with pytest.raises(dsv4_mlx.Error, match=r"tokenizer\.json is missing"):
        dsv4_mlx.load_model(tmp_path / "m")


def test_info_convert_and_eval(case, model, tokens, tmp_path, capsys, monkeypatch):
    source, text = str(case.folder), tmp_path / "text.txt"
    text.write_text("It was a fine morning, and the house was quiet.")
    assert main(["info", source]) == 0 and "Engram" in capsys.readouterr().out
    assert main(["convert", "--model", source, f"--mlx-path={tmp_path}/same"]) == 0
    same = dsv4_mlx.load_model(tmp_path / "same", dtype=mx.float32, round_trips=False)
    assert np.array_equal(same(tokens), model(tokens)) and same.load_drafter
    small = str(tmp_path / "small")
    assert (
        main(
            [
                "convert",
                f"--model={source}",
                f"--mlx-path={small}",
                "--q-bits=2",
                f"--calibrate={text}",
            ]
        )
        == 0
    )
    results = []
    for memory in ("10", "0.001"):
        monkeypatch.setenv("DSV4_MEMORY_GB", memory)
        capsys.readouterr()
        assert (
            main(["eval", f"--model={small}", f"--text={text}", f"--reference={source}", "--json"])
            == 0
        )
        results.append(json.loads(capsys.readouterr().out))
    assert results[0]["kl_divergence"] > 0 and results[0] == pytest.approx(results[1], rel=1e-3)


def test_mlx_lm_loads_it(case, tokens):
    dsv4_mlx.register()
    theirs, tokenizer = mlx_lm.load(str(case.folder))
    ours = dsv4_mlx.load_model(case.folder)
    assert np.array_equal(theirs(tokens), ours(tokens))
    assert mlx_lm.generate(theirs, tokenizer, "ab", max_tokens=3) == mlx_lm.generate(
        ours, tokenizer, "ab", max_tokens=3
    )


def picture(seed):
    return PIL.Image.fromarray(np.random.RandomState(seed).randint(0, 256, (84, 84, 3), np.uint8))


def next_logits(model, session):
    return model(mx.array([[7]]), caches.fork(session._sequence.cache))


def test_a_session_reads_the_golden_image(golden):
    case = golden("v41-image")
    model = dsv4_mlx.load_model(case.folder, dtype=mx.float32, round_trips=False)
    ids, start = case.arrays["tokens"].tolist(), int(case.arrays["image_start"])
    span, stop = ids.count(model.config.image_token_id), int(case.arrays["prefill"])
    session, image = dsv4_mlx.Session(model, None), PIL.Image.fromarray(case.arrays["image"])
    reply_to(session, ids[: start + 1] + ids[start + span : stop], 0, images=[image])
    assert session.tokens == ids[:stop]
    want = case.arrays["logits_unrounded"][case.arrays["positions"] == stop]
    assert worst(model(mx.array([[ids[stop]]]), session._sequence.cache)[0], want) < 1e-3


def test_prefix_reuse_tells_two_images_apart(model, tmp_path):
    prompt = [0, 5, 6, model.config.image_token_id, 8, 9, 10]
    session, logits = dsv4_mlx.Session(model, None, tmp_path, draft=False), {}
    for seed in (0, 1):
        reply_to(session, prompt, 0, images=[picture(seed)])
        assert session.stats.cached_tokens <= 3
        logits[seed] = next_logits(model, session)
    assert worst(logits[0], logits[1]) > 1e-2
    for session in (session, dsv4_mlx.Session(model, None, tmp_path, draft=False)):  # noqa: B020
        for seed in (0, 1):
            reply_to(session, prompt, 0, images=[picture(seed)])
            assert session.stats.cached_tokens == session.stats.prompt_tokens - 1
            assert worst(next_logits(model, session), logits[seed]) < 1e-4


def test_a_long_trim_reads_an_image_again(model, tmp_path):
    session = dsv4_mlx.Session(model, None, draft=False)
    reply_to(session, [0, *range(5, 35)], 0, images=[picture(0)])
    ids, cache = session.tokens, session._sequence.cache
    want = next_logits(model, session)
    mx.save_safetensors(str(tmp_path / "c.safetensors"), *caches.to_arrays(cache))
    cache = caches.from_arrays(*mx.load(str(tmp_path / "c.safetensors"), return_metadata=True))
    caches.trim(cache, 33)
    assert worst(model(mx.array([[*ids[-33:], 7]]), cache)[:, -1:], want) < 1e-4


def test_the_command_takes_images(case, tmp_path, capsys):
    picture(0).save(tmp_path / "a b.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "a b.png").read_bytes()[:200])
    words = ["generate", f"--model={case.folder}", "--ignore-chat-template", "-p", "a", "-m", "1"]
    assert main([*words, "--image", str(tmp_path / "a b.png")]) == 0
    assert "10 prompt tokens" in capsys.readouterr().err
    assert main([*words, "--image", str(tmp_path / "cut.png")]) == 2
    assert "cut.png is damaged" in capsys.readouterr().err


def test_images_that_do_not_fit_the_prompt_or_the_model(model):
    picture(0).save(png := io.BytesIO(), "PNG")
    mark = model.config.image_token_id
    for owner, prompt, images, cause in [
        (small_model(), [1, 2], [png.getvalue()], "no vision tower"),
        (model, [1, mark, 2, mark], [png.getvalue()], "2 image tokens.*1 images"),
        (model, [1], "a.png", "Pass a list"),
        (model, [1], [png.getvalue()] * 600, "no room for a reply"),
    ]:
        with pytest.raises(dsv4_mlx.Error, match=cause):
            dsv4_mlx.Session(owner, None, draft=False).stream(prompt, images=images)
