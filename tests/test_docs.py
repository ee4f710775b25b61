"""The notebooks, the scripts and the manual's examples all run, and its links resolve."""

import io
import re
import runpy
import shlex
from pathlib import Path

import mlx.core as mx
import nbformat
import pytest
from mlx.nn.losses import cross_entropy
from nbclient import NotebookClient
from small_model import small_model, some_tokens

import dsv4_mlx
from dsv4_mlx.checkpoint.sources import DEMO
from dsv4_mlx.cli import main
from dsv4_mlx.explore.catalog import KINDS

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "examples"
README, MANUAL = ROOT / "README.md", sorted((ROOT / "docs").glob("*.md"))
EXPERIMENTS = ROOT / "docs" / "experiments.md"
A_REAL_MODEL = re.compile(r"path/to/(folder|model(\.gguf)?)|(?<=[ \"])flash-q2(?=[\s\"])")
# Commands that end by themselves and need no other file. The others are only parsed.
RUNS_ALONE = re.compile(
    r"(generate|chat|info|models|mlx-lm generate)(?!.*(--image|--adapter|\.gguf))"
)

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


def snippets(page, language="python"):
    """The page's blocks of code, with the demo in the place of any real model."""
    text = A_REAL_MODEL.sub(lambda _: str(DEMO), page.read_text("utf-8"))
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def commands(page):
    """The arguments of each `dsv4` command in the page's shell examples."""
    script = "".join(snippets(page, "sh")).replace("\\\n", "")
    lines = re.findall(r"(?:^|&& |-- )dsv4 (.*)", script, re.MULTILINE)
    return [shlex.split(line, comments=True) for line in lines]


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
    [
        page
        for page in (README, *MANUAL)
        if page != EXPERIMENTS and (snippets(page) or commands(page))
    ],
    ids=lambda path: path.name,
)
def test_a_page_s_examples(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec("\n".join(snippets(page)), {})
    for words in commands(page):
        with monkeypatch.context() as patch:
            if not RUNS_ALONE.match(" ".join(words)):
                patch.setattr(f"dsv4_mlx.cli.{words[0].replace('-', '_')}.run", print)
            elif words[0] not in ("info", "models") and "--schema" not in words:
                words += ["--max-tokens", "3"] + ["--no-thinking"] * (words[0] == "chat")
            patch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"Will it rain?\n")))
            capsys.readouterr()
            assert main(words) == 0, words
            assert capsys.readouterr().out, words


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
