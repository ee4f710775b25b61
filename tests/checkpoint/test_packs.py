"""The packs of oMLX, mlx-serve, mlx-vlm and TensorFold give the logits of DeepSeek's release."""

import json
import re
import shutil

import gguf
import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
from checkpoints import packs, tiny
from checkpoints.release import Tensor
from small_model import worst

import dsv4_mlx
from dsv4_mlx import Error
from dsv4_mlx.cache import Step
from dsv4_mlx.checkpoint import build, drafters, names
from dsv4_mlx.checkpoint.checkpoint import open_checkpoint
from dsv4_mlx.checkpoint.folder import Folder
from dsv4_mlx.checkpoint.matching import match
from dsv4_mlx.checkpoint.slots import slots_of
from dsv4_mlx.checkpoint.tensors import from_disk
from dsv4_mlx.cli import main
from dsv4_mlx.text import releases

TOKENS = mx.array([[5, 17, 3, 29, 11, 8]])
MLX_NAMES = [
    (r"\.w1\.", ".gate_proj."),
    (r"\.w3\.", ".up_proj."),
    (r"\.w2\.", ".down_proj."),
    (r"\.experts\.", ".switch_mlp."),
    (r"hc_(attn|ffn)_", r"\1_hc."),
    (r"hc_head_", "hc_head."),
    (r"gate\.bias$", "gate.e_score_correction_bias"),
]
VLM_V4 = [
    *MLX_NAMES,
    (r"^embed\.", "embed_tokens."),
    (r"^(?=layers|embed|norm|hc_)", "language_model.model."),
    (r"^head\.", "language_model.lm_head."),
]


def logits(model):
    return np.array(model(TOKENS))


def drafted(model, drafter=None):
    drafter = drafter or drafters.own(model)
    step = Step.at(model.backend, TOKENS[:, 1:], [0], [TOKENS.size - 1])
    hidden = model.read(TOKENS[:, :-1], hidden_layers=drafter.hidden_layers)[1]
    cache = drafter.make_cache(model)
    return np.array(drafter.draft(model, hidden, step, cache, lambda x, _: x.argmax(-1)).logits)


class Release:
    def __init__(self, folder):
        self.folder, self.tensors = folder, tiny.read(folder)
        self.model = dsv4_mlx.load_model(folder)
        self.logits = logits(self.model)


@pytest.fixture(scope="module")
def v4(tmp_path_factory):
    return Release(tiny.make(tmp_path_factory.mktemp("v4")))


@pytest.fixture(scope="module")
def v41(golden):
    return Release(golden("v41-text").folder)


@pytest.fixture(scope="module")
def pack(v41, tmp_path_factory):
    return packs.omlx(tmp_path_factory.mktemp("omlx"), v41.folder, v41.tensors)


@pytest.mark.filterwarnings("error")
def test_an_omlx_pack_with_the_release_s_engram_shards(v41, pack):
    model = dsv4_mlx.load_model(pack)
    assert tiny.same_parameters(model, v41.model) and "vision" in model
    assert np.array_equal(logits(model), v41.logits)
    assert np.array_equal(drafted(model), drafted(v41.model))
    assert np.array_equal(logits(mlx_lm.load(str(pack))[0]), v41.logits)


def test_a_converted_omlx_pack_keeps_its_tables(v41, pack, tmp_path):
    assert main(["convert", f"--model={pack}", f"--mlx-path={tmp_path}/out"]) == 0
    assert np.array_equal(logits(dsv4_mlx.load_model(tmp_path / "out", lazy=True)), v41.logits)


@pytest.mark.parametrize(("bits", "group"), [(3, 32), (4, 64)])
def test_an_omlx_pack_with_affine_engram_tables(v41, tmp_path, bits, group):
    affine, fp8 = packs.affine_tables(v41.tensors, bits, group)
    release = packs.write(tmp_path / "release", v41.folder, (v41.tensors | fp8).values())
    want = logits(dsv4_mlx.load_model(release))
    pack = packs.omlx(tmp_path / "pack", v41.folder, v41.tensors, affine)
    assert np.array_equal(logits(dsv4_mlx.load_model(pack)), want)
    assert not np.allclose(want, v41.logits, atol=0.01)


@pytest.mark.filterwarnings("error")
def test_an_oq_pack_with_a_format_for_each_module_and_no_drafter(v41, tmp_path):
    (packed, fp8), plain = packs.affine_tables(v41.tensors, 3, 32), []
    held = {name: t for name, t in v41.tensors.items() if not name.startswith("mtp.")}
    kept = {name: t for name, t in held.items() if ".experts." not in name}
    stacks = packs.as_mlx({name: t for name, t in held.items() if name not in kept})
    for number, stem in enumerate(name[:-6] for name in stacks if name.endswith("weight")):
        codes, scales = (mx.array(stacks[stem + plane].data) for plane in ("weight", "scales"))
        bits = (2, 3, 4, 6, 8)[number % 5]
        planes = mx.quantize(mx.dequantize(codes, scales, mode="mxfp4"), bits=bits)
        packed += map(tiny.tensor_of, (stem + p for p in ("weight", "scales", "biases")), planes)
        wide = (plane.astype(mx.float32) for plane in planes[1:])
        plain.append(tiny.tensor_of(stem + "weight", mx.dequantize(planes[0], *wide, bits=bits)))
    twin = packs.write(tmp_path / "twin", v41.folder, [*(kept | fp8).values(), *plain])
    pack = packs.omlx(tmp_path / "pack", v41.folder, kept, packed)
    text = json.loads((pack / "config.json").read_text())["text_config"]
    text |= {"num_nextn_predict_layers": 0, "dspark_block_size": 0, "dspark_target_layer_ids": []}
    tiny.edit_json(pack / "config.json", text_config=text)
    ours, widened = (dsv4_mlx.load_model(path, round_trips=False) for path in (pack, twin))
    assert worst(logits(ours), logits(widened)) < 1e-4 and drafters.own(ours) is None


def test_mlx_vlm_s_v41_has_its_tables_in_mxfp8(v41, tmp_path):
    rules = [(r"^embed\.", "embed_tokens."), (r"^(?!vision|aligner|image_)", "language_model.")]
    rules += [(r"(?<=experts)" + a, b) for a, b in MLX_NAMES[:3]] + [MLX_NAMES[3]]
    kept = {name: t for name, t in v41.tensors.items() if not name.startswith("mtp.")}
    folder = packs.write(tmp_path, v41.folder, packs.as_mlx(kept).values(), rules)
    assert np.array_equal(logits(dsv4_mlx.load_model(folder)), v41.logits)


TABLE = "language_model.layers.1.engram.embed"


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda pack: pack.update(version=2), "version 2 of oMLX's layout"),
        (lambda pack: pack["quantized_modules"].update(x={"mode": "oqh"}), "format 'oqh'"),
        (lambda pack: pack.update(engram_tables=[1]), "engram_tables does not describe"),
        (lambda pack: pack["engram_tables"][TABLE].update(weight_file="../x"), "outside its"),
        (lambda pack: pack["engram_tables"][TABLE].update(weight_file="engram/x"), "x is missing"),
        (lambda pack: pack["engram_tables"][TABLE].update(scale_key="y"), "it lacks y"),
        (lambda pack: pack["engram_tables"][TABLE].pop("scale_key"), "no supported form"),
        (lambda pack: pack["engram_tables"][TABLE].pop("weight_key"), "does not say where"),
    ],
)
def test_an_omlx_pack_that_cannot_be_read(pack, tmp_path, change, cause):
    for path in pack.iterdir():
        (tmp_path / path.name).symlink_to(path)
    config = json.loads((pack / "config.json").read_text())
    change(config["omlx_deepseek_v41"])
    (tmp_path / "config.json").unlink()
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(Error, match=cause):
        dsv4_mlx.load_model(tmp_path)


@pytest.mark.filterwarnings("error")
def test_omlx_keeps_v4_s_mtp_layer_under_block(v4, tmp_path):
    rules = [*VLM_V4, (r"^mtp\.0\.(?=attn|ffn)", "mtp.0.block.")]
    folder = packs.write(tmp_path, v4.folder, packs.as_mlx(v4.tensors).values(), rules)
    assert "mtp.0.block.attn_hc.scale" in tiny.read(folder)
    model = dsv4_mlx.load_model(folder)
    assert tiny.same_parameters(model, v4.model) and np.array_equal(logits(model), v4.logits)
    assert np.array_equal(drafted(model), drafted(v4.model))


@pytest.mark.parametrize("vlm", [False, True])
def test_vision_exp_loads_for_text(v4, tmp_path, vlm):
    added = ["vision.norm.weight", "aligner.w1.bias", "image_pad", "layers.0.ffn.gate.bias"]
    added += [f"{block}.ffn.gate.bias_vl" for block in ("layers.0", "layers.1", "mtp.0")]
    tensors = packs.as_mlx(v4.tensors) if vlm else dict(v4.tensors)
    tensors |= {name: Tensor(name, "F32", np.arange(4, dtype="f4")) for name in added}
    folder = packs.write(tmp_path, v4.folder, tensors.values(), VLM_V4 * vlm, vision_n_layers=1)
    for load in (dsv4_mlx.load, mlx_lm.load):
        with pytest.warns(RuntimeWarning, match="text only.*Vision-Exp"):
            model, _ = load(str(folder))
        assert np.array_equal(logits(model), v4.logits) and model.mtp


@pytest.mark.parametrize(
    ("dropped", "added", "cause"),
    [
        ("mtp.0.norm.weight", None, "lacks mtp.0.norm"),
        ("mtp.0.e_proj.", None, "neither an MTP head nor"),
        ("mtp.0.norm.weight", Tensor("mtp.0.norm.weight", "F8_E5M2", np.ones(128, "u1")), "E5M2"),
    ],
)
def test_an_unreadable_drafter_costs_a_warning(v4, tmp_path, dropped, added, cause):
    kept = [t for name, t in v4.tensors.items() if not name.startswith(dropped)]
    folder = packs.write(tmp_path, v4.folder, kept + [added] * bool(added))
    with pytest.warns(RuntimeWarning, match=f"without its drafter.*{cause}"):
        model = dsv4_mlx.load_model(folder)
    assert np.array_equal(logits(model), v4.logits) and not model.mtp


@pytest.mark.parametrize(
    ("dropped", "config", "cause"),
    [
        ("aligner.w2.bias", {}, "lacks aligner.w2.bias"),
        ("layers.2.ffn.gate.bias_vl", {}, "not layers.2.ffn.gate.bias_vl"),
        ("", {"vision_config": {"model_type": "another"}}, "no vision_config"),
    ],
)
def test_an_unreadable_tower_costs_a_warning(v41, tmp_path, dropped, config, cause):
    kept = [t for name, t in v41.tensors.items() if name != dropped]
    with pytest.warns(RuntimeWarning, match=f"text only.*{cause}"):
        model = dsv4_mlx.load_model(packs.write(tmp_path, v41.folder, kept, **config))
    assert np.array_equal(logits(model), v41.logits) and "vision" not in model


@pytest.mark.parametrize("kind", ["mtp", "dspark"])
def test_a_drafter_in_a_folder_of_its_own(v4, tmp_path, kind):
    settings = tiny.DSPARK | {"dspark_noise_token_id": 7} if kind == "dspark" else {}
    release = Release(tiny.make(tmp_path / "model", **settings)) if settings else v4
    tensors = [
        tensor
        for name, tensor in packs.as_mlx(release.tensors).items()
        if name.startswith("mtp.") and "confidence_head" not in name
    ]
    rules = [*MLX_NAMES, (r"^mtp\.", "dspark.") if settings else (r"^mtp\.0\.", "mtp.")]
    tensors = [tensor._replace(name=tiny.renamed(tensor.name, rules)) for tensor in tensors]
    folder = tiny.write(
        tmp_path / "head", tensors, settings | {"model_type": f"deepseek_v4_{kind}"}
    )
    model = release.model
    assert np.array_equal(drafted(model, drafters.from_source(model, folder)), drafted(model))
    replies = [
        dsv4_mlx.Session(model, None, draft=draft).stream([5, 6], max_tokens=4, temp=0)
        for draft in (folder, False)
    ]
    first, second = ([token for piece in reply for token in piece.tokens] for reply in replies)
    assert first == second
    with pytest.raises(Error, match=r"only a drafter.*--draft-model"):
        dsv4_mlx.load_model(folder)


def test_ds4_s_v41_drafter(v41, tmp_path):
    config, theirs = v41.model.config, {v: k for k, v in names._GGUF.items()}
    writer = gguf.GGUFWriter(tmp_path / "draft.gguf", "deepseek41-dspark")
    writer.add_array("dspark.target_layer_ids", list(config.dspark_target_layer_ids))
    for key in ("block_size", "markov_rank", "noise_token_id"):
        writer.add_uint32(f"dspark.{key}", getattr(config, f"dspark_{key}"))
    release = open_checkpoint(Folder(v41.folder))
    groups = {path: held for path, held in release.groups.items() if "mtp." in path}
    for entry in match(groups, slots_of(drafters._dspark(release.metadata, config, 3)), config):
        _, stage, rest = entry.slot.path.split(".", 2)
        values = entry.read(from_disk(v41.folder), build.require_now).dequantize()
        name = theirs.get(rest, rest.replace(".", "_") if rest.startswith("hc_") else rest)
        suffix = "" if "bias" in name else ".weight"
        writer.add_tensor(f"mtp.{stage}.{name}{suffix}", np.array(values))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    drafter = drafters.from_source(v41.model, tmp_path / "draft.gguf")
    assert worst(drafted(v41.model, drafter), drafted(v41.model)) < 1e-4


def test_mlx_serve_s_mixed_pack_has_the_release_s_names(v4, tmp_path):
    packed, plain = [], []
    for name, array in tiny.values(v4.tensors).items():
        if array.ndim > 1 and re.search(r"w[qo]_.\.|attn\.wkv|experts|^embed|^head", name):
            bits = 8 if ".experts." not in name else 3 if ".w2." in name else 2
            planes = mx.quantize(mx.array(array), bits=bits)
            array, stem = mx.dequantize(*planes, bits=bits), name.removesuffix("weight")
            packed += map(tiny.tensor_of, (name, stem + "scales", stem + "biases"), planes)
        else:
            packed.append(tiny.tensor_of(name, array))
        plain.append(tiny.tensor_of(name, array))
    ours, widened = (
        dsv4_mlx.load_model(tiny.write(tmp_path / name, tensors), round_trips=False)
        for name, tensors in {"packed": packed, "plain": plain}.items()
    )
    assert worst(logits(ours), logits(widened)) < 1e-4


@pytest.mark.parametrize(
    ("name", "release"),
    [
        ("DeepSeek-V4-Flash-4bit", "v4-preview"),
        ("DeepSeek-V4-Flash-0731-4bit", "v4-0731"),
        ("models--org--DeepSeek-V4-Pro-0813-4bit/snapshots/" + "0a" * 20, "v4-0731"),
    ],
)
def test_both_loaders_use_the_release_s_chat_format_and_no_jinja(v4, tmp_path, name, release):
    folder = shutil.copytree(v4.folder, tmp_path / name)
    (folder / "chat_template.jinja").write_text("from the checkpoint")
    messages = [{"role": "user", "content": "Hello"}]
    options = {"tokenize": False, "reasoning_effort": "max", "enable_thinking": True}
    for load in (dsv4_mlx.load, mlx_lm.load):
        prompt = load(str(folder), lazy=True)[1].apply_chat_template(messages, **options)
        assert prompt.startswith(releases.BOS + releases.named(release).efforts["max"])
    _, given = mlx_lm.load(str(folder), {"chat_template": "from the caller"}, lazy=True)
    assert given.apply_chat_template(messages, tokenize=False) == "from the caller"


@pytest.mark.parametrize(
    ("architecture", "name", "release"),
    [
        ("deepseek41", "DeepSeek-V4.1-Flash-1017-IQ2_XXS-Q2_K-imatrix", "v4.1"),
        ("deepseek4", "DeepSeek-V4-Pro-IQ2XXS-w2Q2K-Instruct-imatrix-0813", "v4-0731"),
        ("deepseek4", "DeepSeek-V4-Flash-Vision-Exp-IQ2XXS-w2Q2K", "v4-0731"),
        ("deepseek4", "DeepSeek-V4-Pro-Q4K-Layers00-30", "v4-preview"),
    ],
)
def test_the_chat_format_of_a_gguf(architecture, name, release):
    metadata = {"general.architecture": architecture}
    assert releases.detect(metadata, f"/models/{name}.gguf").name == release
