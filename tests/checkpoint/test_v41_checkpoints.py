"""V4.1 through every door: GGUF, convert, eval, mlx-lm, and images in a session."""

import io
import json
import shutil

import gguf
import mlx.core as mx
import mlx_lm
import numpy as np
import PIL.Image
import pytest
from checkpoints import gguf_files
from session_tools import reply_to
from small_model import small_model, worst

import dsv4_mlx
from dsv4_mlx import cache as caches
from dsv4_mlx.checkpoint import build, names
from dsv4_mlx.checkpoint.checkpoint import open_checkpoint
from dsv4_mlx.checkpoint.folder import Folder
from dsv4_mlx.checkpoint.tensors import from_disk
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


def write_gguf(case, model, path, rename=lambda name: name, **options):
    """The text model as ds4 lays it out, in float32."""
    checkpoint = open_checkpoint(Folder(case.folder))
    writer = gguf.GGUFWriter(path, "deepseek41", **options)
    theirs = {v: k for k, v in names._GGUF.items()}
    writer.add_string("deepseek41.config", json.dumps(checkpoint.metadata))
    writer.add_string("deepseek41.engram.encoding", "e4m3_e8m0_32_row264")
    writer.add_array("deepseek41.engram.token_map", model.ngrams.classes.tolist())
    for entry in build.skeleton(checkpoint)[1]:
        if not entry.slot.path.startswith(names.VISION):
            _, *layer, rest = f".{entry.slot.path}".replace(".layers.", ".").split(".", 2)
            name = theirs.get(rest, rest.replace(".", "_"))
            name = "".join(
                [*(f"blk.{n}." for n in layer), name, "" if "bias" in name else ".weight"]
            )
            values = entry.read(from_disk(case.folder), build.require_now).dequantize()
            writer.add_tensor(name, np.array(values.flatten(0, 1) if "wo_a" in rest else values))
    for layer, table in zip(model.config.engram.layer_ids, model.ngrams.tables, strict=True):
        rows = np.concatenate([plane.array for plane in table], axis=1).view(np.int8)
        writer.add_tensor(rename(f"blk.{layer}.engram_embd.weight"), rows)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("lazy", [False, True])
def test_ds4_s_gguf_gives_the_release_s_logits(case, model, tokens, tmp_path, lazy):
    path = write_gguf(case, model, tmp_path / "m.gguf")
    ours = dsv4_mlx.load_model(path, dtype=mx.float32, round_trips=False, lazy=lazy)
    assert worst(ours(tokens), model(tokens)) < 1e-4


def test_ds4_s_split_gguf_has_its_tables_in_a_later_part(case, model, tokens, tmp_path):
    write_gguf(case, model, tmp_path / "m.gguf", split_max_tensors=60)
    assert len(list(tmp_path.iterdir())) > 2
    ours = dsv4_mlx.load_model(tmp_path, dtype=mx.float32, round_trips=False)
    assert worst(ours(tokens), model(tokens)) < 1e-4


def test_a_lazy_model_reads_its_weights_before_it_catches_up(case, model, tokens, tmp_path):
    path, cache = write_gguf(case, model, tmp_path / "m.gguf"), model.make_cache()
    lazy = dsv4_mlx.load_model(path, dtype=mx.float32, round_trips=False, lazy=True)
    model(tokens, cache)
    dsv4_mlx.cache.trim(cache, 20)
    lazy.catch_up(cache)
    assert worst(lazy(tokens[:, 4:], cache), model(tokens)[:, 4:]) < 1e-4


def test_llama_cpp_s_schema_is_refused(tmp_path):
    listed = [gguf_files.Listed("per_layer_token_embd.weight", "F32", (32, 4))]
    path = gguf_files.write(tmp_path / "m.gguf", {"general.architecture": "deepseek41"}, listed)
    with pytest.raises(dsv4_mlx.Error, match=r"llama\.cpp's schema.*per_layer_token_embd"):
        dsv4_mlx.load_model(path)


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
