"""`dsv4 tune` on real kernels with a clock that counts launches, and the table that it saves."""

import json
import shutil
import time
import warnings
from dataclasses import replace
from functools import partial
from pathlib import Path

import mlx.core as mx
import pytest
from checkpoints import tiny
from short_configs import SHORT_FLASH, SHORT_V41
from small_model import small_model

from dsv4_mlx.backend import Backend, Target, saved_tuning, sources, targets, tuning
from dsv4_mlx.backend.dry_run import DryRun
from dsv4_mlx.backend.tuning import CANDIDATES, CUDA, METAL
from dsv4_mlx.bench.random import LAYOUTS, fill_randomly
from dsv4_mlx.cli import main
from dsv4_mlx.cli import tune as command
from dsv4_mlx.models import base
from dsv4_mlx.tune import rig, sample
from dsv4_mlx.tune.rig import WORKLOADS, Rig, Workload

SAMPLE = Path(__file__).parents[1] / "samples" / "tuning-v1.json"


@pytest.fixture(autouse=True)
def _own_cache_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "cache_folder", lambda: tmp_path / "cache")
    monkeypatch.delenv(tuning.VARIABLE, raising=False)


def test_the_faster_choice_is_saved_and_a_wrong_one_is_not(target, tmp_path, monkeypatch, capsys):
    launches, launch = [], Target.launch

    def counted(self, name, *args, **options):
        launches.append(name)
        outputs = launch(self, name, *args, **options)
        return [-x for x in outputs] if options["template"].get("EARLY") == 0 else outputs

    sizes = {"num_hidden_layers": 1, "compress_ratios": [0, 0], "moe_intermediate_size": 128}
    folder = tiny.make(tmp_path / "private", **sizes, num_experts_per_tok=1)
    monkeypatch.setattr(Target, "launch", counted)
    own = replace(target, tuning=METAL, lazy=False, remembers=False, verdicts={})
    monkeypatch.setattr(targets, "available", lambda: own)
    monkeypatch.setattr(command, "perf_counter", lambda: len(launches) / 1000)
    monkeypatch.setattr(command, "ceilings", lambda: (1e9, 1e12))
    monkeypatch.setattr(command, "WORKLOADS", (Workload("decode", 1, 1, 1),))
    choices = {"hyper_early_chunks": (0,), "matmul_simds": (4,), "fused_hyper_tokens": (0, 8)}
    monkeypatch.setattr(command, "CANDIDATES", choices)
    monkeypatch.setattr(command, "COMBINATIONS", ())

    assert main(["tune", f"--model={folder}", "--minutes=0"]) == 2
    assert "time ran out" in capsys.readouterr().err and not saved_tuning.path().exists()
    assert main(["tune", f"--model={folder}"]) == 0
    report = capsys.readouterr().out
    assert saved_tuning.table_in_force("metal") == replace(METAL, fused_hyper_tokens=8)
    assert "kept     fused_hyper_tokens 0 -> 8" in report and "Tried every choice" in report
    assert "HyperMix disagrees with its reference" in report and "matmul_simds" not in report
    assert "mxfp4, mxfp8" in report and "private" not in report
    assert main(["tune", "--reset"]) == 0 and saved_tuning.table_in_force("metal") == METAL


def test_a_timed_decode_step_does_not_wait_for_the_one_before(monkeypatch):
    """If it did, a choice that spares the host would not show what it gains in real decoding."""
    looked, real = [], base.in_vocabulary

    def noting(tokens, size, wait):
        safe, unseen = real(tokens, size, wait=wait)
        looked.append(unseen is None)
        return safe, unseen

    model, decode = small_model(), Workload("decode", 1, 3, 1)
    model.backend = DryRun(Target("metal", METAL))
    made = Rig(sample.Sample(model, 1, 64, 0, 0, []), (decode,), time.perf_counter)
    monkeypatch.setattr(base, "in_vocabulary", noting)
    made.seconds(METAL, decode)
    assert looked == [False] * 3


@pytest.mark.parametrize(("config", "layout"), [(SHORT_FLASH, "mlx-4bit"), (SHORT_V41, "q2")])
def test_the_workloads_reach_every_field_at_the_real_widths(config, layout, monkeypatch):
    monkeypatch.setattr(sample, "fill_randomly", partial(fill_randomly, lazy=True))
    monkeypatch.setattr(rig, "filled_cache", lambda *_: None)
    made = sample.sample_of(config, LAYOUTS[layout], mx.bfloat16, Backend(Target("metal", METAL)))
    calls = (made_rig := Rig(made, WORKLOADS, None)).calls
    # Repeated, V4.1's layers would score only the candidates that the first time through left.
    longest = max(len(model.layers) for model in made_rig._models.values())
    assert longest == len(made.model.layers) * (1 if config is SHORT_V41 else 3)
    idle = {
        field
        for field, values in CANDIDATES.items()
        if all(
            calls(replace(METAL, **{field: value}), workload) == calls(METAL, workload)
            for workload in WORKLOADS
            for value in values
        )
    }
    # MLX cannot multiply by any of q2's formats. Where it can, only the head is left to our matmul.
    if layout == "q2":
        assert idle == {"mlx_matmuls", "sort_pairs_from"}
    else:
        assert idle == {"dequantize_from", "slab_pairs_from"}


def test_a_load_on_a_gpu_uses_the_saved_table_unless_another_is_named(monkeypatch):
    table = replace(CUDA, untiled_rows=(4, 2), dequantize_from=tuning.NEVER)
    saved_tuning.save(table)
    monkeypatch.setattr(mx, "default_device", lambda: mx.Device(mx.gpu))
    monkeypatch.setattr(mx.metal, "is_available", lambda: False)
    assert targets.available().tuning == table
    monkeypatch.setenv(tuning.VARIABLE, "cuda")
    assert targets.available().tuning == CUDA


def test_another_chip_does_not_see_it(monkeypatch):
    saved_tuning.save(CUDA)
    monkeypatch.setattr(mx, "device_info", lambda: {"device_name": "Apple M3 Ultra"})
    with warnings.catch_warnings(action="error"):
        assert saved_tuning.table_in_force("metal") == METAL


def test_a_table_of_version_1_is_read(monkeypatch):
    monkeypatch.setattr(sources, "digest", lambda: "sample")
    monkeypatch.setattr(mx, "__version__", "0.32.5")
    saved_tuning.require_writable()
    shutil.copy(SAMPLE, saved_tuning.path())
    assert saved_tuning.table_in_force("metal") == replace(METAL, cores=40, untiled_rows=(4, 2))


@pytest.mark.parametrize(
    ("spoil", "note"),
    [
        (lambda r: r | {"version": 2}, "another version of dsv4-mlx"),
        (lambda r: r | {"kernels": "older"}, "another version of dsv4-mlx"),
        (lambda r: r | {"mlx": "0.1"}, "another version of MLX"),
        (lambda r: r | {"choices": r["choices"] | {"matmul_simds": 0}}, "damaged"),
        (lambda r: r | {"choices": r["choices"] | {"index_tiles": True}}, "damaged"),
        (lambda r: r | {"choices": {}}, "damaged"),
        (lambda r: [r], "damaged"),
        (lambda r: json.dumps(r).encode()[:-9], "damaged"),
        (lambda r: b"\xff\x00\x80", "damaged"),
    ],
)
def test_a_stale_or_damaged_table_is_ignored_with_a_note(spoil, note):
    saved_tuning.save(CUDA)
    data = spoil(json.loads(saved_tuning.path().read_text()))
    saved_tuning.path().write_bytes(data if isinstance(data, bytes) else json.dumps(data).encode())
    with pytest.warns(RuntimeWarning, match=f"{note}.*dsv4 tune"):
        assert saved_tuning.table_in_force("metal") == METAL


def test_what_cannot_be_tuned_or_saved_is_said_at_once(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(targets, "available", lambda: None)
    assert main(["tune"]) == 0 and "no GPU" in capsys.readouterr().out
    assert main(["tune", "--model=m", "--shapes=pro"]) == 2
    monkeypatch.setattr(targets, "available", lambda: Target("metal", METAL))
    (tmp_path / "cache").write_text("")
    assert main(["tune"]) == 2 and "XDG_CACHE_HOME" in capsys.readouterr().err


def test_reset_says_what_to_do_about_a_table_that_it_cannot_remove(capsys):
    saved_tuning.path().mkdir(parents=True)
    assert main(["tune", "--reset"]) == 2 and "Delete it yourself" in capsys.readouterr().err


def test_reset_has_nothing_to_remove_where_the_folder_is_a_file():
    sources.write_whole(saved_tuning.path().parent, "mine")
    assert main(["tune", "--reset"]) == 0 and saved_tuning.path().parent.read_text() == "mine"
