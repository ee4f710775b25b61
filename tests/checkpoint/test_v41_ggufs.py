"""V4.1 as ds4 and as llama.cpp write it gives the logits of DeepSeek's release."""

import json
from functools import cached_property

import gguf
import mlx.core as mx
import numpy as np
import pytest
from checkpoints import gguf_files
from small_model import worst

import dsv4_mlx
from dsv4_mlx.checkpoint import build, drafters, names
from dsv4_mlx.checkpoint.checkpoint import open_checkpoint
from dsv4_mlx.checkpoint.folder import Folder
from dsv4_mlx.checkpoint.tensors import from_disk

EXACT = {"dtype": mx.float32, "round_trips": False}


class Release:
    def __init__(self, folder):
        self.folder, self.checkpoint = folder, open_checkpoint(Folder(folder))
        self.model = dsv4_mlx.load_model(folder, **EXACT)

    @cached_property
    def arrays(self):
        """The text model's parameters in float32, under ds4's names."""
        theirs, arrays = {v: k for k, v in names._GGUF.items()}, {}
        for entry in build.skeleton(self.checkpoint)[1]:
            if not entry.slot.path.startswith(names.VISION):
                _, *layer, rest = f".{entry.slot.path}".replace(".layers.", ".").split(".", 2)
                name = theirs.get(rest, rest.replace(".", "_"))
                name = "".join(f"blk.{n}." for n in layer) + name + ".weight" * ("bias" not in name)
                values = entry.read(from_disk(self.folder), build.require_now).dequantize()
                arrays[name] = np.array(values.flatten(0, 1) if "wo_a" in rest else values)
        return arrays


@pytest.fixture(scope="module")
def release(golden):
    return Release(golden("v41-text").folder)


@pytest.fixture(scope="module")
def model(release):
    return release.model


@pytest.fixture(scope="module")
def tokens(golden):
    return mx.array(golden("v41-text").arrays["tokens"][None, :24])


def finish(writer, arrays):
    for name, array in arrays.items():
        writer.add_tensor(name, array)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_ds4(release, path, **options):
    writer, ngrams = gguf.GGUFWriter(path, "deepseek41", **options), release.model.ngrams
    writer.add_string("deepseek41.config", json.dumps(release.checkpoint.metadata))
    writer.add_string("deepseek41.engram.encoding", "e4m3_e8m0_32_row264")
    writer.add_array("deepseek41.engram.token_map", ngrams.classes.tolist())
    tables = {
        f"blk.{layer}.engram_embd.weight": np.hstack([p.array for p in table]).view(np.int8)
        for layer, table in zip(ngrams.config.layer_ids, ngrams.tables, strict=True)
    }
    finish(writer, release.arrays | tables)
    return path


# The golden model's config under llama.cpp's keys, with the hash's constants still to be added.
LLAMA_CPP_KEYS = gguf_files.KEYS | {
    "block_count": 8, "context_length": 4096, "attention.head_count": 4,
    "attention.compress_ratios": [0, 2, 2, 2, 1, 1, 1, 1, 0, 0, 0],
    "attention.indexer.head_count": 32, "attention.indexer.top_k": 32,
    "attention.layer_norm_rms_epsilon": 1e-20, "attention.output_lora_rank": 64,
    "attention.q_lora_rank": 64, "expert_count": 8, "expert_feed_forward_length": 64,
    "expert_used_count": 3, "hash_layer_count": 0, "rope.scaling.original_context_length": 256,
    "attention.kv_source_layers": [1, 3, 4], "attention.indexer.source_layers": [1, 3, 4, 6],
    "attention.indexer.candidate_source_layer": 4, "attention.indexer.candidate_block_size": 8,
    "attention.indexer.candidate_top_k_blocks": 8, "ple.layers": [1, 3], "ple.ngram_size": 4,
    "ple.heads_per_ngram": 2, "embedding_length_per_layer_input": 64, "engram.pad_token_id": 2,
}  # fmt: skip
PRIMES = [211, 223, 227, 229, 233, 239, 241, 251, 257, 263, 269, 271]


def write_llama_cpp(release, path, table, kind="F32", changes=()):
    """`table` has every Engram layer's rows, as `kind`. A change to None leaves that key out."""
    writer, ngrams = gguf.GGUFWriter(path, "deepseek41"), release.model.ngrams
    keys = LLAMA_CPP_KEYS | {
        "ple.head_vocab_sizes": PRIMES,
        "ple.head_offsets": np.cumsum([0, *PRIMES[:-1]]).tolist(),
        "ple.layer_multipliers": ngrams.multipliers.ravel().tolist(),
        "engram.token_map": ngrams.classes.tolist(),
    }
    for key, value in (keys | dict(changes)).items():
        if value is not None:
            wide = gguf.GGUFValueType.UINT64 if key.endswith("multipliers") else None
            writer.add_key_value(
                f"deepseek41.{key}", value, gguf.GGUFValueType.get_type(value), wide
            )
    arrays = dict(release.arrays)
    for layer in ngrams.config.layer_ids:
        q, k = (arrays.pop(f"blk.{layer}.engram_{side}_norm.weight") for side in "qk")
        arrays[f"blk.{layer}.engram_gate.weight"] = q * k
    writer.add_tensor("per_layer_token_embd.weight", table, raw_dtype=gguf_files.Type[kind])
    finish(writer, arrays)
    return path


@pytest.mark.parametrize("lazy", [False, True])
def test_ds4_s_gguf_gives_the_release_s_logits(release, model, tokens, tmp_path, lazy):
    path = write_ds4(release, tmp_path / "m.gguf")
    ours = dsv4_mlx.load_model(path, lazy=lazy, **EXACT)
    assert worst(ours(tokens), model(tokens)) < 1e-4


def test_ds4_s_split_gguf_has_its_tables_in_a_later_part(release, model, tokens, tmp_path):
    write_ds4(release, tmp_path / "m.gguf", split_max_tensors=60)
    assert len(list(tmp_path.iterdir())) > 2
    ours = dsv4_mlx.load_model(tmp_path, **EXACT)
    assert worst(ours(tokens), model(tokens)) < 1e-4


def test_a_lazy_model_reads_its_weights_before_it_catches_up(release, model, tokens, tmp_path):
    path, cache = write_ds4(release, tmp_path / "m.gguf"), model.make_cache()
    lazy = dsv4_mlx.load_model(path, lazy=True, **EXACT)
    model(tokens, cache)
    dsv4_mlx.cache.trim(cache, 20)
    lazy.catch_up(cache)
    assert worst(lazy(tokens[:, 4:], cache), model(tokens)[:, 4:]) < 1e-4


def test_llama_cpp_s_gguf_gives_the_release_s_logits(release, model, tokens, tmp_path):
    codes, scales = (np.vstack([t[n].array for t in model.ngrams.tables]) for n in (0, 1))
    values = np.array(mx.from_fp8(mx.array(codes), mx.float32))
    values *= np.exp2(scales - 127.0).repeat(32, axis=1)
    table = gguf.quantize(values, gguf_files.Type.BF16)
    ours = dsv4_mlx.load_model(
        write_llama_cpp(release, tmp_path / "m.gguf", table, "BF16"), **EXACT
    )
    assert worst(ours(tokens), model(tokens)) < 1e-4
    assert ours.config.plans == model.config.plans
    assert ours.config.candidate_topk_blocks == ours.config.candidate_block_size == 8
    # Its config has none of a drafter's keys.
    drafter = drafters.unloaded(release.checkpoint)(ours)
    assert drafter.mtp[0].ffn.gate.weight.shape[0] == 4


@pytest.mark.parametrize("kind", ["IQ4_NL", "MXFP4"])
def test_llama_cpp_s_quantised_engram_table(release, tokens, tmp_path, kind):
    stored, rows = gguf_files.Type[kind], sum(PRIMES)
    blocks = gguf_files.random_blocks(np.random.RandomState(0), stored, 2 * rows, 1)
    tables = {kind: blocks.reshape(rows, -1)}
    tables["F32"] = gguf.dequantize(tables[kind], stored)
    ours, widened = (
        dsv4_mlx.load_model(write_llama_cpp(release, tmp_path / f"{k}.gguf", table, k), **EXACT)
        for k, table in tables.items()
    )
    assert np.array_equal(ours(tokens[:, :6]), widened(tokens[:, :6]))


@pytest.mark.parametrize(
    ("changes", "rows", "cause"),
    [
        ({"ple.layers": None}, 2914, r"schema for deepseek41 that is not supported.*ple\.layers"),
        ({"ple.head_offsets": [0] * 12}, 2914, "head_offsets do not follow"),
        ({"engram.token_map": "none"}, 2914, "token_map is 'none'"),
        ({"ple.layer_multipliers": [1] * 8}, 2914, "layer_multipliers does not follow"),
        ({}, 2913, "too few rows"),
    ],
)
def test_llama_cpp_s_gguf_that_cannot_be_read(release, tmp_path, changes, rows, cause):
    path = write_llama_cpp(release, tmp_path / "m.gguf", np.ones((rows, 64), "f4"), changes=changes)
    with pytest.raises(dsv4_mlx.Error, match=cause):
        dsv4_mlx.load_model(path, lazy=True)
