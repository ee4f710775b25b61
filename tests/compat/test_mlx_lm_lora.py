"""mlx-lm's fine-tuning: training, adapters on the kernels, and fusing."""

import json

import mlx.core as mx
import mlx.nn as nn
import mlx_lm
import pytest
from checkpoints import gguf_files
from mlx.optimizers import Adam
from mlx.utils import tree_flatten, tree_unflatten
from mlx_lm.tuner import trainer
from mlx_lm.tuner.trainer import grad_checkpoint
from mlx_lm.tuner.utils import linear_to_lora_layers, load_adapters
from small_model import small_model, small_model_41, some_tokens, worst

import dsv4_mlx
from dsv4_mlx.backend import Backend
from dsv4_mlx.checkpoint.sources import DEMO
from dsv4_mlx.cli import main
from dsv4_mlx.compat import training
from dsv4_mlx.formats.blocks import BlockFormat
from dsv4_mlx.layers import adapters
from dsv4_mlx.layers.linear import BlockLinear
from dsv4_mlx.models.v4.model import Block

TEXT = "The kernel reads the packed rows, and the cache keeps the rings."
LORA = {"rank": 4, "scale": 2.0, "dropout": 0.0}


def loss_of(model, tokens):
    return nn.losses.cross_entropy(model(tokens[:, :-1]), tokens[:, 1:]).mean()


def gradients_of(model, tokens):
    _, gradients = nn.value_and_grad(model.train(), loss_of)(model, tokens)
    return dict(tree_flatten(gradients))


def with_random_adapters(model, **options):
    mx.random.seed(0)
    linear_to_lora_layers(model.freeze(), len(model.layers), LORA | options)
    for _, module in model.named_modules():
        if "lora_b" in module:
            module.lora_b = 0.05 * mx.random.normal(module.lora_b.shape)
    return model.eval()


def train(model, folder, *options):
    (folder / "train.jsonl").write_text(json.dumps({"text": TEXT}))
    places = ["--model", str(model), "--data", str(folder), "--adapter-path", str(folder)]
    sizes = ["--batch-size", "1", "--num-layers", "2", "--learning-rate", "1e-3"]
    assert main(["mlx-lm", "lora", "--train", *places, *sizes, *options]) == 0
    return str(folder)


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    return train(DEMO, tmp_path_factory.mktemp("adapter"), "--iters", "5")


@pytest.fixture(scope="module")
def tokens():
    return mx.array([dsv4_mlx.load(lazy=True)[1].encode(TEXT)])


@pytest.fixture(scope="module")
def base_loss(tokens):
    return loss_of(dsv4_mlx.load_model(), tokens).item()


def test_lora_lowers_the_loss_and_fusing_keeps_it(adapter, tokens, base_loss, tmp_path):
    loss = loss_of(mlx_lm.load(str(DEMO), adapter_path=adapter)[0], tokens).item()
    assert loss < base_loss - 1
    fuse = ["mlx-lm", "fuse", "--model", str(DEMO), "--adapter-path", adapter, "--save-path"]
    assert main([*fuse, str(tmp_path / "dense"), "--dequantize"]) == 0
    assert abs(loss_of(dsv4_mlx.load_model(tmp_path / "dense"), tokens) - loss) < 0.05
    assert main([*fuse, str(tmp_path / "packed")]) == 0
    assert loss_of(mlx_lm.load(str(tmp_path / "packed"))[0], tokens) < base_loss - 1


def test_the_adapter_changes_the_output_on_the_kernels(adapter, tokens, prefill_kernels):
    model = dsv4_mlx.load_model(dtype="float32", backend="reference", round_trips=False)
    before = model(tokens[:, :3])
    want = load_adapters(model, adapter).eval()(tokens[:, :3])
    model.backend, cache = prefill_kernels, model.make_cache()
    got = mx.concatenate([model(tokens[:, at : at + 1], cache) for at in range(3)], axis=1)
    assert worst(got, want) < 1e-4
    assert worst(got, before) > 1e-2


def test_adapters_compute_what_mlx_lm_would(monkeypatch):
    model, tokens = with_random_adapters(small_model()), mx.array([some_tokens(12)])
    got = model(tokens)
    monkeypatch.setattr(adapters, "_ADAPTERS", ())
    assert worst(got, model(tokens)) < 1e-4
    assert worst(got, small_model()(tokens)) > 1e-2


def test_gradient_checkpointing_changes_no_gradient(monkeypatch):
    model, tokens = with_random_adapters(small_model(True)), mx.array([some_tokens(133)])
    want = gradients_of(model, tokens)
    mx.eval(want)
    # mlx-lm replaces the method for good; this puts it back afterwards.
    monkeypatch.setattr(Block, "__call__", Block.__call__)
    grad_checkpoint(model.layers[0])
    got = gradients_of(model, tokens)
    assert all(mx.allclose(got[name], want[name], atol=1e-5) for name in want)
    assert all(mx.any(got[f"layers.{n}.attn.compressor.wkv.lora_b"]) for n in (0, 1))


def test_full_fine_tuning_lowers_the_loss(tokens, base_loss, tmp_path):
    dense = str(tmp_path / "dense")
    assert main(["mlx-lm", "convert", "--hf-path", str(DEMO), "--mlx-path", dense, "-d"]) == 0
    # Five layers reach one that routes by token id, whose table has no gradient.
    options = ["--fine-tune-type", "full", "--num-layers", "5", "--iters", "2"]
    adapter = train(dense, tmp_path, *options)
    assert loss_of(mlx_lm.load(dense, adapter_path=adapter)[0], tokens) < base_loss - 1


@pytest.fixture
def gguf(tmp_path):
    path = gguf_files.write(tmp_path / "model.gguf", *gguf_files.small(), seed=0)
    return dsv4_mlx.load_model(path, dtype="float32", backend="reference", round_trips=False)


def test_adapters_on_gguf_blocks_train_and_fuse(gguf):
    tokens = mx.array([some_tokens(5)])
    blocks = [p for p, module in gguf.named_modules() if isinstance(module, BlockLinear)]
    before, model = gguf(tokens), with_random_adapters(gguf)
    gradients = gradients_of(model, tokens)
    assert "layers.0.ffn.experts.w1" in blocks
    assert all(mx.any(gradients[f"{p}.lora_a"]) for p in blocks if p.startswith("layers."))
    want = model.eval()(tokens)
    assert worst(want, before) > 5e-2
    with pytest.raises(dsv4_mlx.Error, match="dequantize=True"):
        model.layers[0].ffn.experts.w1.fuse()
    fused = [(p, m.fuse(dequantize=True)) for p, m in model.named_modules() if "lora_a" in m]
    assert worst(model.update_modules(tree_unflatten(fused))(tokens), want) < 1e-2


def test_an_adapter_on_an_embedding_in_blocks_is_its_fused_table(gguf):
    gguf.embed, tokens = gguf.head, mx.array([some_tokens(3)])
    before, model = gguf(tokens), with_random_adapters(gguf, keys=["embed"])
    want, model.embed = model(tokens), model.embed.fuse(dequantize=True)
    assert worst(model(tokens), want) < 1e-2 < worst(before, want)


def test_blocks_under_an_adapter_stay_on_the_kernels(gguf, target, monkeypatch):
    model, ran = with_random_adapters(gguf), []
    backend = model.backend = Backend(target)
    monkeypatch.setattr(backend, "run", lambda op, *args: ran.append(op) or op.reference(*args))
    model(mx.array([some_tokens(1)]), model.make_cache())
    formats = {f for op in ran for f in getattr(op, "formats", [getattr(op, "format", None)])}
    held = {m.format for _, m in model.layers[0].named_modules() if isinstance(m, BlockLinear)}
    assert {f for f in formats if isinstance(f, BlockFormat)} == held


def test_v41_trains_as_it_is_and_compiling_comes_back_on(tmp_path):
    dsv4_mlx.register()
    model, ids = with_random_adapters(small_model_41(), keys=["attn.wq_a"]), some_tokens(12)
    before = loss_of(model, mx.array([ids])).item()
    args = trainer.TrainingArgs(batch_size=1, iters=3, adapter_file=str(tmp_path / "adapters"))
    trainer.train(model, Adam(1e-3), [(ids, 0)], args=args)
    assert loss_of(model.eval(), mx.array([ids])).item() < before
    assert training._compiling()
