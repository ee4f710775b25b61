"""`dsv4 models`."""

import json
import re
from pathlib import Path

import pytest

from dsv4_mlx.checkpoint.catalogue import CATALOGUE
from dsv4_mlx.cli import main


@pytest.fixture
def listing(monkeypatch, capsys):
    def run(gigabytes, *flags):
        monkeypatch.setenv("DSV4_MEMORY_GB", str(gigabytes))
        assert main(["models", *flags]) == 0
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize(
    ("gigabytes", "names"),
    [(88, []), (92, ["flash-q2"]), (103, ["flash-q2", "flash-q2-q4"]), (500, list(CATALOGUE))],
)
def test_a_model_fits_if_it_leaves_room_to_work_in(listing, gigabytes, names):
    rows = json.loads(listing(gigabytes, "--json"))
    assert [row["name"] for row in rows if row["suits"] == "fits"] == names


def test_the_list_gives_sizes_sources_and_a_next_step(listing):
    text = listing(103)
    assert re.search(r"^v41-q2 +365\.7 GB +162\.9 GB ", text, re.MULTILINE)
    assert all(listed.source in text for listed in CATALOGUE.values())
    assert text.endswith("dsv4 chat --model flash-q2\n")
    assert "No published checkpoint runs in so little" in listing(4)


def test_the_manual_has_the_catalogue_s_sizes():
    page = (Path(__file__).parents[2] / "docs" / "which-model.md").read_text("utf-8")
    for name, listed in CATALOGUE.items():
        sizes = rf"\| {listed.download} GB \| {listed.weights} GB \|"
        assert re.search(rf"^\| `{name}` \|.*{sizes}", page, re.MULTILINE), name
