"""Prompts, against DeepSeek's vectors and against deepseek-recipe."""

import json

import pytest

from dsv4_mlx.text.chat import render_chat


def vector(shared_dir, family, number):
    folder = shared_dir / "formats" / "chat"
    given = json.loads((folder / family / f"test_input_{number}.json").read_bytes())
    given = given if isinstance(given, dict) else {"messages": given}
    mode = json.loads((folder / "modes.json").read_bytes())[family][str(number)]
    options = {"tools": given.get("tools"), "enable_thinking": mode == "thinking"}
    expected = (folder / family / f"test_output_{number}.txt").read_bytes().decode()
    return given["messages"], options, expected


@pytest.mark.parametrize("number", [1, 2, 3, 4])
@pytest.mark.parametrize("release", ["v4-preview", "v4-0731", "v4.1"])
def test_vectors_render_byte_for_byte(shared_dir, release, number):
    messages, options, expected = vector(shared_dir, "v41" if release == "v4.1" else "v4", number)
    assert render_chat(messages, release=release, **options) == expected
