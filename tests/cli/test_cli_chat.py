"""`dsv4 chat`."""

import io
import json
import re
import shutil
import signal
from pathlib import Path

import mlx.core as mx
import pytest
from scripted import ScriptedSession, demo_tokenizer, ids_of

from dsv4_mlx.cli import chat, main
from dsv4_mlx.engine.sequence import CachedSequence

SAMPLE = Path(__file__).parents[1] / "samples" / "conversation-v1"


@pytest.fixture
def talk(monkeypatch, capsys):
    def run(typed, *flags, session=None):
        if session:
            monkeypatch.setattr(chat, "session_from", lambda _: session)
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        status = main(["chat", "--temp", "0", *map(str, flags)])
        return status, *capsys.readouterr()

    return run


def test_reasoning_is_shown_apart_and_turns_add_up(talk):
    session = ScriptedSession("Clouds gather.</think>Yes.")
    _, out, err = talk("Will it rain?\r\nAnd later?\n", "--thinking", session=session)
    assert out == "Yes.\nYes.\n" and err.count("Clouds gather.") == 2
    assert re.search(r"Will it rain\?<.*Yes\..*And later\?<", session.prompt_text)


def test_commands_and_several_lines(talk):
    session, typed = ScriptedSession("Yes."), 'one\n/reset\n"""\n/two\nthree\n"""\n/quit\nfour\n'
    assert talk(typed, "--system-prompt", "Be brief.", session=session)[0] == 0
    assert session.calls == 2 and "one" not in session.prompt_text
    assert "Be brief." in session.prompt_text and ">/two\nthree<" in session.prompt_text
    status, _, err = talk("/thing\n", session=session)
    assert status == 2 and "/help" in err


def test_ctrl_c_stops_only_the_reply(talk):
    def script(prompt):
        yield from ids_of("It will")
        if "later" not in prompt:
            signal.raise_signal(signal.SIGINT)
        yield from ids_of(" rain all day.")

    session, handler = ScriptedSession(script), signal.getsignal(signal.SIGINT)
    status, out, err = talk("Will it rain?\nAnd later?\n", session=session)
    cut, whole = out.splitlines()
    assert status == 0 and "Stopped." in err and whole == "It will rain all day."
    assert cut.startswith("It will") and "day" not in cut and f"{cut}<" in session.prompt_text
    assert signal.getsignal(signal.SIGINT) is handler


def test_a_resumed_conversation_needs_no_new_prefill(talk, tmp_path):
    folder, first = tmp_path / "rainy days é", "It was a fine morning. " * 30
    _, out, _ = talk(f"{first}\n/save {folder}\nWhy?\n", "-m", 6)
    _, again, err = talk("Why?\n", "-m", 6, "--resume", folder)
    assert again.strip() and out.endswith(again)
    total, cached = map(int, re.search(r"(\d+) prompt tokens \((\d+) cached", err).groups())
    assert total > 180 and total - cached < 16


def test_a_conversation_of_version_1_resumes_and_is_not_overwritten(talk, tmp_path):
    folder = shutil.copytree(SAMPLE, tmp_path / "saved")
    before = (folder / "conversation.json").read_bytes()
    status, _, err = talk(f"Why?\n/save {folder}\n", "-m", 2)
    assert status == 2 and "another conversation" in err
    assert (folder / "conversation.json").read_bytes() == before
    status, _, err = talk(f"Why?\n/save {folder}\n", "-m", 2, "--resume", folder)
    assert status == 0 and "will be read again" in err
    old, new = json.loads(before), json.loads((folder / "conversation.json").read_bytes())
    assert new | {"messages": new["messages"][:-2]} == old


@pytest.mark.parametrize("presses", [2, 3, 4])
def test_ctrl_c_again_and_again_in_a_prefill_stops_only_the_reply(talk, monkeypatch, presses):
    prefill, left = CachedSequence.prefill, [0, presses]

    def pressing(*args):
        for _ in range(left.pop(0) if left else 0):
            signal.raise_signal(signal.SIGINT)
        prefill(*args)

    monkeypatch.setattr(CachedSequence, "prefill", pressing)
    status, _, err = talk("Will it rain?\nNever mind.\nAnd later?\n", "-m", 2, "--no-draft")
    assert status == 0 and not left and err.count("Stopped.") == err.count("forgotten") == 1
    assert re.search(r"\([1-9]\d* cached", err.splitlines()[-1])


def test_a_saved_cache_holds_nothing_that_was_forgotten(talk, tmp_path):
    reset, loaded, secret = tmp_path / "reset", tmp_path / "loaded", "The key is under the mat."
    typed = f"{secret}\n/reset\n/save {reset}\n{secret}\n/load {SAMPLE}\n/save {loaded}\n"
    assert talk(typed, "-m", 2, "--system-prompt", "Be brief.")[0] == 0
    assert [path.name for path in reset.iterdir()] == ["conversation.json"]
    saved = mx.load(str(loaded / "cache.safetensors"))
    text = demo_tokenizer().decode(saved["session.tokens"].tolist())
    messages = json.loads((loaded / "conversation.json").read_bytes())["messages"]
    assert secret not in text and messages[-1]["content"] in text
    session = ScriptedSession("Yes.")
    status, _, err = talk("Why?\n", "--resume", reset, session=session)
    assert status == 0 and "warning" not in err
    assert "Be brief." in session.prompt_text and secret not in session.prompt_text
