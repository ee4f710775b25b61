"""The notebooks, the example scripts and the manual's Python all run, and its links resolve."""

import re
import runpy
from pathlib import Path

import mlx.core as mx
import nbformat
import pytest
from mlx.nn.losses import cross_entropy
from nbclient import NotebookClient
from small_model import small_model, some_tokens

import dsv4_mlx
from dsv4_mlx.explore.catalog import KINDS

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "examples"
README, MANUAL = ROOT / "README.md", sorted((ROOT / "docs").glob("*.md"))
NEEDS_A_CHECKPOINT = re.compile(r"^[^#\n]*(path/to|\.gguf|deepseek-ai/)", re.MULTILINE)


def run_notebook(name):
    """Its figures and its printed text."""
    notebook = nbformat.read(EXAMPLES / f"{name}.ipynb", as_version=4)
    NotebookClient(notebook, timeout=120, resources={"metadata": {"path": EXAMPLES}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    figures = sum("image/png" in output.get("data", ()) for output in outputs)
    return figures, "".join(o.text for o in outputs if o.get("name") == "stdout")


def test_getting_started():
    figures, text = run_notebook("getting-started")
    assert figures == 4 and re.search(r"\([1-9]\d* cached", text)


def test_compressed_attention():
    figures, text = run_notebook("compressed-attention")
    assert figures == 5 and re.search(r"sum +1\.000", text)


def test_steering_and_forking():
    _, text = run_notebook("steering-and-forking")
    assert re.search(r"scale 0.* that she .*scale 2.* that he ", text, re.DOTALL)
    assert len(re.findall(r"\([1-9]\d+ of \d+ tokens reused", text)) == 3


@pytest.mark.parametrize("script", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.name)
def test_scripts(script, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", [script.name])
    runpy.run_path(str(script))
    assert capsys.readouterr().out.strip()


def test_the_demo_s_training_objective_is_the_model_s_own_loss(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES / "train_demo")
    objective = runpy.run_path(str(EXAMPLES / "train_demo" / "objective.py"))
    model, tokens = small_model(mtp=True), mx.array([some_tokens(258)])
    want = cross_entropy(model(tokens[:, :-2]), tokens[:, 1:-1], reduction="mean")
    objective["adapt"](model)
    batch = objective["Batch"](tokens, mx.arange(256)[None], mx.zeros((1, 256)))
    total, parts, _ = objective["losses"](model, batch)
    assert float(parts[0]) == pytest.approx(float(want), rel=1e-4) and total > parts[0]


def snippets(page):
    found = re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)
    return [code for code in found if not NEEDS_A_CHECKPOINT.search(code)]


@pytest.mark.parametrize("page", [README, *filter(snippets, MANUAL)], ids=lambda path: path.name)
def test_snippets(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec("\n".join(snippets(page)), names)
    assert names["model"].config.num_hidden_layers


@pytest.mark.parametrize("page", [README, *MANUAL], ids=lambda path: path.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w-]", "", h.lower().replace(" ", "-")) for h in headings]


def test_every_public_and_recorded_name_is_in_the_manual():
    api, explore = ((ROOT / "docs" / name).read_text("utf-8") for name in ("api.md", "explore.md"))
    assert all(f"`{name}" in api for name in (*dsv4_mlx.__all__, *dsv4_mlx.explore.__all__))
    assert all(f"`{name}" in explore for name in (*KINDS, *dsv4_mlx.plot.__all__))
