"""Every safetensors layout gives the same parameters, through our loader and through mlx-lm's."""

import json
import subprocess
import sys
from dataclasses import replace

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
from checkpoints import tiny
from checkpoints.release import Tensor
from mlx.utils import tree_flatten

import dsv4_mlx
from dsv4_mlx.bench.random import random_model
from dsv4_mlx.cache import Step
from dsv4_mlx.checkpoint import tensors as reading
from dsv4_mlx.formats.matrix import Affine, Dense, Microscaled
from dsv4_mlx.layers.linear import matrix_of
from dsv4_mlx.models.registry import read_config

OURS = [(r"(hc_[a-z]+)_", r"\1.")]
PROJECTIONS = [(r"\.w1\.", ".gate_proj."), (r"\.w3\.", ".up_proj."), (r"\.w2\.", ".down_proj.")]
COMMON = [
    *PROJECTIONS,
    (r"hc_(attn|ffn)_", r"\1_hc."),
    (r"gate\.bias", "gate.e_score_correction_bias"),
    (r"^embed", "embed_tokens"),
    (r"^", "model."),
    (r"^model\.head", "lm_head"),
]
COMMUNITY = [*COMMON, (r"hc_head_", "hc_head."), (r"\.experts\.", ".switch_mlp.")]
TRANSFORMERS = [
    *COMMON,
    (r"hc_head_", "hc_head.hc_"),
    (r"\.attn_norm", ".input_layernorm"),
    (r"\.ffn_norm", ".post_attention_layernorm"),
    (r"\.attn\.", ".self_attn."),
    (r"\.ffn\.", ".mlp."),
    (r"compressor\.norm", "compressor.kv_norm"),
    (r"indexer(\.compressor)?", "compressor.indexer"),
    (r"weights_proj", "scorer.weights_proj"),
    (r"w([qo]_[ab])", r"\1_proj"),
    (r"\.w(kv|gate)", r".\1_proj"),
    (r"q_norm", "q_a_norm"),
    (r"attn_sink", "sinks"),
    (r"\.ape", ".position_bias"),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.make(tmp_path_factory.mktemp("release") / "modèle [v4] (2)")


@pytest.fixture(scope="module")
def model(folder):
    return dsv4_mlx.load_model(folder)


@pytest.fixture(scope="module")
def trunk(folder):
    return {k: v for k, v in tiny.values(tiny.read(folder)).items() if not k.startswith("mtp.")}


def assert_holds(model, values):
    held = dict(tree_flatten(model.parameters()))
    for path, module in model.named_modules():
        if (matrix := matrix_of(module)) is not None:
            held = {k: v for k, v in held.items() if k not in (f"{path}.scales", f"{path}.biases")}
            held[f"{path}.weight"] = matrix.dequantize()
    wanted = {tiny.renamed(name, OURS): array for name, array in values.items()}
    assert held.keys() == wanted.keys()
    for name, array in wanted.items():
        got = np.array(held[name].astype(mx.float32))
        assert np.array_equal(got.reshape(array.shape), array), name


def test_the_release_loads_without_loss_and_stays_quantised(folder, model):
    assert_holds(model, tiny.values(tiny.read(folder)))
    layer = model.layers[1]
    assert matrix_of(layer.ffn.experts.w2).format == Microscaled(4)
    assert matrix_of(layer.attn.wo_a).format == Microscaled(8)
    assert matrix_of(model.head).format == Dense(mx.bfloat16)
    assert layer.attn_norm.weight.dtype == layer.ffn.gate.bias.dtype == mx.float32
    assert model.layers[0].ffn.gate.tid2eid.dtype == mx.int32
    assert len(model.mtp) == 1 and not model.training


def test_nothing_is_lazy_after_loading(folder, tmp_path):
    parameters = [array for _, array in tree_flatten(dsv4_mlx.load_model(folder).parameters())]
    mx.export_to_dot(str(tmp_path / "graph"), *parameters)
    assert "->" not in (tmp_path / "graph").read_text()


def test_loading_needs_little_more_than_the_weights(folder):
    mx.synchronize()
    before = mx.get_active_memory()
    mx.reset_peak_memory()
    model = dsv4_mlx.load_model(folder)
    weights = sum(array.nbytes for _, array in tree_flatten(model.parameters()))
    layer = sum(array.nbytes for _, array in tree_flatten(model.layers[0].parameters()))
    # Metal rounds each of these small buffers up to a page.
    assert mx.get_peak_memory() - before <= max(weights, mx.get_active_memory() - before) + layer


def test_large_tensors_are_read_in_pieces(folder, model, monkeypatch):
    monkeypatch.setattr(reading, "_CHUNK_BYTES", 10_000)
    assert tiny.same_parameters(dsv4_mlx.load_model(folder), model)


def test_a_lazy_model_is_the_same_model(folder, model):
    lazy = dsv4_mlx.load_model(folder, lazy=True)
    assert np.array_equal(tiny.logits(lazy), tiny.logits(model))
    assert tiny.same_parameters(lazy, model)


def test_dspark_tensors_are_skipped(tmp_path, trunk):
    assert_holds(dsv4_mlx.load_model(tiny.make(tmp_path, **tiny.DSPARK)), trunk)


def test_a_base_model_has_float_scales_and_fp8_experts(folder, tmp_path):
    tensors = tiny.read(folder)
    for name in [name for name in tensors if ".experts." in name]:
        shared = tensors[tiny.renamed(name, [(r"experts\.\d", "shared_experts")])]
        tensors[name] = shared._replace(name=name)
    written = [
        Tensor(t.name, "F32", np.exp2(t.data - 127.0).astype("f4")) if t.dtype == "F8_E8M0" else t
        for t in tensors.values()
    ]
    model = dsv4_mlx.load_model(tiny.write(tmp_path, written))
    assert matrix_of(model.layers[0].ffn.experts.w1).format == Microscaled(8)
    assert_holds(model, tiny.values(tensors))


def test_transformers_names_with_fused_experts(trunk, tmp_path):
    arrays = {tiny.renamed(name, TRANSFORMERS): array for name, array in trunk.items()}
    for stem in (f"model.layers.{n}.mlp.experts." for n in range(3)):
        halves = [arrays.pop(f"{stem}{half}_proj.weight") for half in ("gate", "up")]
        arrays[stem + "gate_up_proj"] = np.concatenate(halves, axis=1)
        arrays[stem + "down_proj"] = arrays.pop(stem + "down_proj.weight")
    assert "model.layers.1.self_attn.compressor.indexer.scorer.weights_proj.weight" in arrays
    tiny.write(tmp_path, [tiny.tensor_of(*item) for item in arrays.items()])
    assert_holds(dsv4_mlx.load_model(tmp_path), trunk)


@pytest.mark.parametrize(
    ("rules", "experts", "split_groups"),
    [
        (COMMUNITY, {"mode": "mxfp4", "bits": 4, "group_size": 32}, False),
        (COMMUNITY, {"mode": "affine", "bits": 2, "group_size": 32}, False),
        ([(r"\.experts" + a, ".experts" + b) for a, b in PROJECTIONS], {"bits": 3}, False),
        ([], {"bits": 8}, True),
    ],
    ids=["mlx-community-4bit", "2bit-DQ", "pipenetwork", "numbered-wo_a"],
)
def test_mlx_layouts(trunk, tmp_path, rules, experts, split_groups):
    written, wanted, listed = [], dict(trunk), {"group_size": 64, "bits": 4}
    for name, array in trunk.items():
        if array.ndim < 2 or not name.endswith("weight"):
            written.append(tiny.tensor_of(tiny.renamed(name, rules), array))
            continue
        options = experts if ".experts." in name else {"bits": 4, "group_size": 64}
        planes = mx.quantize(mx.array(array, mx.bfloat16), **options)
        wide = [p.astype(mx.float32) if p.dtype == mx.bfloat16 else p for p in planes]
        wanted[name] = np.array(mx.dequantize(*wide, **options, dtype=mx.float32))
        stem = tiny.renamed(name, rules).removesuffix(".weight")
        listed[stem] = options
        for suffix, plane in zip(("weight", "scales", "biases"), planes, strict=False):
            parts = {"": plane}
            if split_groups and "wo_a" in name:
                parts = {f".{n}": part for n, part in enumerate(mx.split(plane, 2))}
            written += [tiny.tensor_of(f"{stem}{n}.{suffix}", part) for n, part in parts.items()]
    tiny.write(tmp_path, written, tiny.CONFIG | {"quantization": listed})
    model = dsv4_mlx.load_model(tmp_path)
    assert_holds(model, wanted)
    assert matrix_of(model.layers[0].attn.wo_a).format == Affine(4, 64, mx.bfloat16)
    assert tiny.same_parameters(mlx_lm.utils.load_model(tmp_path)[0], model)


def test_mlx_lm_builds_our_model_and_generates(tmp_path):
    # Not the shared folder: mlx-lm's own search for shards takes brackets for a pattern.
    folder = tiny.make(tmp_path)
    model, tokenizer = dsv4_mlx.load(folder)
    theirs, their_tokenizer = mlx_lm.load(str(folder))
    assert isinstance(theirs, type(model)) and tiny.same_parameters(theirs, model)
    text = mlx_lm.generate(model, tokenizer, "the é", max_tokens=4)
    pieces = list(mlx_lm.stream_generate(theirs, their_tokenizer, "the é", max_tokens=4))
    assert len(pieces) == 4 and "".join(piece.text for piece in pieces) == text
    assert tokenizer.eos_token_ids == {1}


def test_what_mlx_lm_converts_loads_again(tmp_path, model):
    mlx_lm.convert(str(tiny.make(tmp_path / "in")), str(tmp_path / "out"), dtype="bfloat16")
    assert tiny.same_parameters(dsv4_mlx.load_model(tmp_path / "out"), model)


def test_json_with_a_byte_order_mark_and_crlf(tmp_path, model):
    for path in tiny.make(tmp_path).glob("*.json"):
        text = json.dumps(json.loads(path.read_text()), indent=1, ensure_ascii=False)
        path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    loaded, tokenizer = dsv4_mlx.load(tmp_path)
    assert tiny.same_parameters(loaded, model)
    assert tokenizer.decode(tokenizer.encode("the é")) == "the é"


def test_no_code_from_a_checkpoint_runs(tmp_path):
    folder, witness = tiny.make(tmp_path / "model"), tmp_path / "ran"
    (folder / "custom.py").write_text(f"open({str(witness)!r}, 'w')")
    auto = {"AutoConfig": "custom.C", "AutoTokenizer": ["custom.T", "custom.T"]}
    tiny.edit_json(folder / "config.json", model_file="custom.py", auto_map=auto)
    tiny.edit_json(folder / "tokenizer_config.json", auto_map=auto, chat_template="{{ 1 }}")
    _, tokenizer = dsv4_mlx.load(folder)
    assert not witness.exists() and tokenizer.chat_template != "{{ 1 }}"


def test_importing_the_package_imports_no_framework():
    code = "import sys, dsv4_mlx; assert not {'mlx_lm', 'transformers'} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("layout", ["q2", "release"])
def test_random_models_give_finite_logits_and_spread_their_routing(layout):
    config = read_config(tiny.CONFIG | {"hidden_size": 256, "n_routed_experts": 34})
    model = random_model(replace(config, num_hidden_layers=2), layout, share_experts=True)
    first, second = (layer.ffn for layer in model.layers)
    assert first.experts.w1.weight is second.experts.w1.weight
    assert 0.5 < tiny.logits(model).std() < 2
    step = Step.at(model.backend, mx.arange(200, dtype=mx.int32)[None], [0], [200])
    x = model.embed.weight[step.tokens].astype(model.dtype)
    for ffn in (first, second):
        assert len(np.unique(ffn.gate(x, step)[0])) == 34


def test_a_full_size_random_model_is_as_large_as_the_real_file():
    model = random_model("flash", "q2", lazy=True)
    nbytes = sum(array.nbytes for _, array in tree_flatten(model.parameters()))
    assert nbytes == pytest.approx(86_714_775_900, rel=1e-4)
