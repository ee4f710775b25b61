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
EXPERIMENTS = ROOT / "docs" / "experiments.md"
NEEDS_A_CHECKPOINT = re.compile(r"^[^#\n]*(path/to|\.gguf|deepseek-ai/)", re.MULTILINE)

# For each notebook: how many figures it has, and the printed results that its text speaks of.
NOTEBOOKS = {
    "getting-started": (4, r"\([1-9]\d* cached"),
    "compressed-attention": (
        5,
        r"row +0 [^\n]*Darcy'\nrow +11 [^\n]*Elizabeth.*As it is: +' Darcy'.*"
        r"Rows hidden:(?![^\n]*Darcy).*sum +1\.000",
    ),
    "steering-and-forking": (
        0,
        r"scale 0.* that she .*scale 2.* that he (.*\([1-9]\d+ of \d+ tokens reused){3}",
    ),
    "finding-a-head": (
        1,
        r"layer 3 head 3 recovers (89|9\d)%.* 9\d% ' Anne'.*that head: (5[7-9]|6[0-3])%.*"
        r"Every head: +2\..*Without that head: +0\..*Without the others: +2\.",
    ),
}


def assert_shows(notebook, figures, results):
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    text = "".join(output.text for output in outputs if output.get("name") == "stdout")
    assert sum("image/png" in output.get("data", ()) for output in outputs) == figures
    assert re.search(results, text, re.DOTALL), text


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_holds_its_results_and_gives_them_again(path):
    notebook = nbformat.read(path, as_version=4)
    assert_shows(notebook, *NOTEBOOKS[path.stem])
    NotebookClient(notebook, timeout=120, resources={"metadata": {"path": EXAMPLES}}).execute()
    assert_shows(notebook, *NOTEBOOKS[path.stem])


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


def test_each_experiment_is_ten_lines_and_prints_the_number_in_its_comment(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    blocks = snippets(EXPERIMENTS)
    assert max(len(re.findall(r".+", code)) for code in blocks) <= 10
    exec("\n".join(blocks), {})
    stated = [float(number) for number in re.findall(r"print\(.*  # (\S+)", "\n".join(blocks))]
    assert list(map(float, capsys.readouterr().out.split())) == pytest.approx(stated, abs=0.03)


@pytest.mark.parametrize(
    "page",
    [README, *(page for page in MANUAL if snippets(page) and page != EXPERIMENTS)],
    ids=lambda path: path.name,
)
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
