"""The tensor listings of published checkpoints, at full size, as sparse files."""

import json
import shutil
import subprocess
import sys

import pytest
from checkpoints import hollow

import dsv4_mlx
from dsv4_mlx.checkpoint.catalogue import CATALOGUE
from dsv4_mlx.checkpoint.names import place_of
from dsv4_mlx.checkpoint.slots import slots_of
from dsv4_mlx.cli import main
from dsv4_mlx.config.presets import FLASH, V41
from dsv4_mlx.models.registry import make_model

FOLDERS = {
    "official-v4-flash": "v4-flash",
    "official-v4-flash-0731": "v4-flash-0731",
    "official-v4-pro": "v4-pro",
    "official-v41-flash-text": "v41-flash",
    "mlx-community-4bit": "mlx-community-4bit",
    "mlx-community-2bit-dq": "mlx-community-2bit-dq",
}
GGUFS = [
    "gguf-ds4-flash-q2",
    "gguf-ds4-flash-q2-q4",
    "gguf-ds4-flash-q4",
    "gguf-ds4-flash-mxfp4",
    "gguf-ds4-pro-q2",
    "gguf-ds4-v41-q2",
    "gguf-llamacpp-flash-0731-mxfp4",
    "gguf-unsloth-flash-ud-q2_k_xl",
]

# In a process of its own, so that the peak memory is that of these loads. Times include imports.
MEASURE = """
import json, pathlib, re, resource, sys, time
import dsv4_mlx
from mlx.utils import tree_flatten
load, imports, found = dsv4_mlx.load_model, time.process_time(), []
for source in sys.argv[1:]:
    began = time.process_time()
    arrays = tree_flatten(load(source, lazy=True).parameters())
    found.append([imports + time.process_time() - began, sum(a.nbytes for _, a in arrays)])
    del arrays
if sys.platform == "linux":  # where getrusage also counts the process that started this one
    status = pathlib.Path("/proc/self/status").read_text()
    peak = int(re.search(r"VmHWM:\\s*(\\d+)", status)[1]) * 1024
else:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
print(json.dumps([peak, found]))
"""


@pytest.fixture
def scratch(tmp_path):
    """Emptied afterwards: tools that do not know sparse files would see terabytes."""
    yield tmp_path
    shutil.rmtree(tmp_path)


def test_every_listing_loads_lazily(shared_dir, scratch, record_property):
    formats = shared_dir / "formats"
    sources = {n: hollow.write_folder(formats, n, c, scratch / n) for n, c in FOLDERS.items()}
    sources |= {name: hollow.write_gguf(formats, name, scratch / name) for name in GGUFS}
    command = [sys.executable, "-c", MEASURE, *map(str, sources.values())]
    peak, found = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    record_property("peak", peak)
    assert peak < 1e9
    for name, (seconds, nbytes) in zip(sources, found, strict=True):
        record_property(name, seconds)
        # The weights stay as small as they are stored. DSpark's 11 GB are left out.
        stored = 156e9 if name.endswith("0731") else hollow.manifest(formats, name)["tensor_bytes"]
        # So are the 203 GB of Engram tables.
        stored -= 264 * sum(V41.engram.num_embeddings) * ("v41" in name)
        assert nbytes == pytest.approx(stored, rel=0.003), name


def test_the_pipenetwork_names_fill_every_slot(shared_dir):
    listing = hollow.manifest(shared_dir / "formats", "mlx-pipenetwork-mixed-4_8bit")
    places = [place_of(name) for name, _, _ in hollow.unfold(listing)]
    assert len(set(places)) == listing["tensor_count"]
    assert {place.path for place in places} == {slot.path for slot in slots_of(make_model(FLASH))}


@pytest.mark.parametrize(
    ("name", "cause"),
    [("gguf-early-fork-fp8", "early fork.*attn_kv_latent"), ("gguf-ds4-flash-mtp", "a drafter")],
)
def test_other_ggufs_are_refused_by_name(shared_dir, scratch, name, cause):
    with pytest.raises(dsv4_mlx.Error, match=cause):
        dsv4_mlx.load_model(hollow.write_gguf(shared_dir / "formats", name, scratch / name))


@pytest.mark.parametrize(
    ("name", "listing"),
    [
        ("flash-q2", "gguf-ds4-flash-q2"),
        ("flash-q2-q4", "gguf-ds4-flash-q2-q4"),
        ("flash-4bit", "mlx-community-4bit"),
        ("flash-mxfp4", "gguf-ds4-flash-mxfp4"),
        ("flash-0731", "official-v4-flash-0731"),
        ("v41-q2", "gguf-ds4-v41-q2"),
        ("pro-q2", "gguf-ds4-pro-q2"),
    ],
)
def test_the_catalogue_has_the_sizes_of_the_listings(shared_dir, name, listing):
    tensor_bytes = hollow.manifest(shared_dir / "formats", listing)["tensor_bytes"]
    assert CATALOGUE[name].download == round(tensor_bytes / 1e9, 1)


@pytest.mark.parametrize(
    ("experts", "download", "weights"), [("Q4_K", 518.6, 315.8), ("MXFP4", 501.6, 298.8)]
)
def test_ds4_s_larger_v41_files(shared_dir, scratch, capsys, experts, download, weights):
    """They are its 2-bit file with wider experts. `download` is the published size."""
    path = hollow.write_gguf(shared_dir / "formats", "gguf-ds4-v41-q2", scratch / "m", experts)
    assert main(["info", str(path), "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    sizes = [round(facts[key] / 1e9, 1) for key in ("file_bytes", "weight_bytes")]
    assert sizes == [download, weights]


def test_info_and_load_agree_on_what_fits(shared_dir, scratch, capsys, monkeypatch):
    path = str(hollow.write_gguf(shared_dir / "formats", "gguf-ds4-flash-q2", scratch / "q2"))
    monkeypatch.setenv("DSV4_MEMORY_GB", "88")
    assert main(["info", path, "--context", "1000000", "--dtype", "bfloat16", "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert facts["variant"] == "DeepSeek V4 Flash" and not facts["fits"]
    assert set(facts["types"]["routed experts"]) == {"IQ2_XXS", "Q2_K"}
    assert 3400 < facts["cache_bytes_per_token"] <= 3600
    for extra, verdict in enumerate(["Fits      yes", "Fits      no; at most"]):
        main(["info", path, "--dtype=bfloat16", f"--context={facts['longest_context'] + extra}"])
        text = capsys.readouterr().out
        assert verdict in text and "86.7 GB" in text and "2, 4, ..., 42" in text
    monkeypatch.setenv("DSV4_MEMORY_GB", "12")
    with pytest.raises(dsv4_mlx.Error, match=r"86\.7 GB.*14\.2 GB.*12\.0 GB.*DSV4_MEMORY_GB=15"):
        dsv4_mlx.load_model(path)
