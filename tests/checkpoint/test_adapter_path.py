"""`adapter_path`, on each kind of source."""

import json

import mlx.core as mx
import mlx_lm
import numpy as np
import pytest
from checkpoints import gguf_files, tiny
from mlx.utils import tree_flatten
from mlx_lm.tuner.utils import linear_to_lora_layers

import dsv4_mlx
from dsv4_mlx import Error
from dsv4_mlx.cli import main
from dsv4_mlx.text.releases import BOS

KEYS = ["attn.wq_a", "ffn.shared_experts.w2"]
SETTINGS = {
    "num_layers": 1,
    "lora_parameters": {"rank": 2, "scale": 2.0, "dropout": 0.5, "keys": KEYS},
}


def adapt(model, folder):
    """Give `model` a random adapter, and save that as mlx-lm's `lora` does."""
    mx.random.seed(0)
    linear_to_lora_layers(model.freeze(), 1, SETTINGS["lora_parameters"])
    for _, module in model.named_modules():
        if "lora_b" in module:
            module.lora_b = mx.random.normal(module.lora_b.shape)
    folder.mkdir()
    weights = dict(tree_flatten(model.trainable_parameters()))
    mx.save_safetensors(str(folder / "adapters.safetensors"), weights)
    (folder / "adapter_config.json").write_text(json.dumps(SETTINGS))
    return model.eval()


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    root = tmp_path_factory.mktemp("adapted")
    metadata, tensors = gguf_files.small(vocab=259)  # So that every id has a spelling.
    keys = metadata | gguf_files.tokenizer_keys(tiny.tokenizer_spec())
    made = {
        "folder": tiny.make(root / "release"),
        "gguf": gguf_files.write(root / "m.gguf", keys, tensors, seed=1),
    }
    for kind, source in made.items():
        model = dsv4_mlx.load_model(source)
        plain = tiny.logits(model)
        logits = tiny.logits(adapt(model, root / kind))
        assert np.abs(logits - plain).max() > 0.01
        made[kind] = source, root / kind, logits
    return made


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("kind", ["folder", "gguf"])
def test_an_adapter_loads_with_any_source(sources, kind, lazy):
    source, adapter, logits = sources[kind]
    model = dsv4_mlx.load_model(source, adapter_path=adapter, lazy=lazy)
    assert np.array_equal(tiny.logits(model), logits)


@pytest.mark.parametrize("command", [["generate"], ["mlx-lm", "generate", "--verbose=F"]])
def test_the_flag_takes_an_adapter_for_a_gguf(sources, command, capsys):
    source, adapter, _ = sources["gguf"]
    words = [f"--model={source}", f"--prompt={BOS}the", "--ignore-chat-template", "--temp=0"]
    texts = []
    for path in (None, adapter):
        model, tokenizer = dsv4_mlx.load(source, adapter_path=path)
        texts.append(mlx_lm.generate(model, tokenizer, f"{BOS}the", max_tokens=4))
        assert main([*command, *words, "-m=4", *[f"--adapter-path={path}"] * bool(path)]) == 0
        assert capsys.readouterr().out.strip() == texts[-1].strip()
    assert all(texts) and texts[0] != texts[1]


def test_a_faulty_adapter_is_named(sources, tmp_path):
    source, adapter, _ = sources["folder"]
    with pytest.raises(Error, match=r"does not fit this model.*lora_"):
        dsv4_mlx.load_model(source, adapter_path=sources["gguf"][1])
    # These are found before the model is looked for.
    with pytest.raises(Error, match=r"no adapter_config\.json or adapters\.safetensors"):
        dsv4_mlx.load(tmp_path / "nothing", adapter_path=tmp_path)
    (tmp_path / "adapters.safetensors").write_bytes(
        (adapter / "adapters.safetensors").read_bytes()[:-1]
    )
    for settings, cause in [({}, "lacks num_layers and lora_parameters"), (SETTINGS, "cut short")]:
        (tmp_path / "adapter_config.json").write_text(json.dumps(settings))
        with pytest.raises(Error, match=cause):
            dsv4_mlx.load(tmp_path / "nothing", adapter_path=tmp_path)
