"""`dsv4 generate`, `bench` and `doctor`."""

import io
import json
import re
from dataclasses import replace
from unittest.mock import MagicMock

import pytest
from small_model import SETTINGS

from dsv4_mlx.backend import Backend, Size, sources
from dsv4_mlx.bench import measure, timing
from dsv4_mlx.cli import COMMANDS, doctor, generate, main
from dsv4_mlx.config.presets import PRESETS
from dsv4_mlx.models.registry import read_config
from dsv4_mlx.text.corpus import read_text


@pytest.mark.parametrize("command", [name for name in COMMANDS if name != "mlx-lm"])
def test_help(command, capsys):
    with pytest.raises(SystemExit) as stopped:
        main([command, "--help"])
    assert stopped.value.code == 0 and f"dsv4 {command}" in capsys.readouterr().out


def test_generate_uses_the_demo_and_says_so(capsys):
    assert main(["generate", "--temp", "0", "-m", "12"]) == 0
    out, err = capsys.readouterr()
    assert len(re.findall(r"[a-z]{2,}", out)) >= 5
    assert "toy" in err and "--model deepseek-ai/" in err and "12 generated" in err


def test_generate_takes_a_schema_from_a_file(capsys, tmp_path):
    (path := tmp_path / "schema.json").write_text('{"enum": [1, 2]}', encoding="utf-8-sig")
    assert main(["generate", "--schema", str(path), "--prompt", "It", "--no-draft"]) == 0
    assert json.loads(capsys.readouterr().out) in (1, 2)


def test_a_character_that_the_terminal_lacks_is_escaped(monkeypatch):
    monkeypatch.setattr("sys.stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert main(["generate", "--schema", '{"const": "é"}', "--prompt", "It", "--no-draft"]) == 0
    terminal.seek(0)
    assert terminal.read().strip() == r'"\xe9"'


def test_a_prompt_from_stdin_may_have_a_byte_order_mark(capsys, monkeypatch):
    flags = ["generate", "--seed", "1", "-m", "5", "--prompt"]
    main([*flags, "She said"])
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"\xef\xbb\xbfShe said")))
    want = capsys.readouterr().out
    assert main([*flags, "-"]) == 0 and capsys.readouterr().out == want


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["generate", "--model", "./no such folder"], "no such folder"),
        (["generate", "--schema", "{type"], "--schema is not JSON"),
        (["generate", "--schema", '{"not": {}}'], "cannot be enforced"),
        (["generate", "--draft-model", "./none.gguf"], "none.gguf"),
        (["bench", "--random", "flash", "--model", "x"], "Pass only one"),
        (["bench", "--json", "no/such/folder.json"], "folder that exists"),
        (["chat", "--resume", "./nowhere"], "/save"),
        (["chat", "--reasoning-effort", "utmost"], "utmost"),
        (["serve", "--api-key", "two words"], "API key"),
    ],
    ids=str,
)
def test_mistakes_get_one_message_and_status_2(words, message, capsys):
    assert main(words) == 2
    assert message in capsys.readouterr().err.splitlines()[-1]


@pytest.fixture
def small_flash(monkeypatch):
    sizes = {"hidden_size": 256, "moe_intermediate_size": 256, "o_lora_rank": 128}
    sizes |= {"num_hidden_layers": 1, "compress_ratios": [4]}
    monkeypatch.setitem(PRESETS, "flash", read_config(SETTINGS | sizes))


@pytest.mark.parametrize("flags", [["--layout", "q2"], ["--layout", "release", "--decode-only"]])
def test_bench(flags, small_flash, tmp_path, monkeypatch):
    monkeypatch.setattr(measure, "DECODE_STEPS", 3)
    file = tmp_path / "bench.json"
    words = ["bench", "--random", "flash", "--contexts", "16,8192" if flags[2:] else "16,40"]
    assert main([*words, *flags, "--json", str(file)]) == 0
    report = json.loads(file.read_text())
    assert report["device"] and "commit" in report and not report["fallbacks"]
    short, long = report["results"]
    assert set(short) == {"context", "prefill_tps", "decode_tps", "cache_bytes", "peak_bytes"}
    assert short["decode_tps"] > 0 and (short["prefill_tps"] is None) == bool(flags[2:])
    assert 0 < short["cache_bytes"] <= long["cache_bytes"] < long["peak_bytes"]


@pytest.mark.parametrize("broken", [False, True])
def test_doctor(broken, small_flash, target, monkeypatch, capsys):
    target, real = replace(target, verdicts={}, _built={}), sources.kernel
    if broken:
        wrong = real("experts_up")[1].replace("GUIDE, SCALE", "GUIDE, 1.0f")
        monkeypatch.setattr(
            sources, "kernel", lambda n: (real(n)[0], wrong) if n == "experts_up" else real(n)
        )
    monkeypatch.setattr(doctor, "open_backend", lambda _: Backend(target))
    monkeypatch.setattr(doctor, "_PASSES", {"decode": Size(1, 1, 127)})
    monkeypatch.setattr(timing, "seconds", lambda work: 1e-6)
    assert main(["doctor", "--shapes", "flash", "--layout", "release"]) == broken
    report = capsys.readouterr().out
    passed, count = map(int, re.search(r"(\d+) of (\d+) \w+ kernel variants", report).groups())
    assert count - passed == broken == len(re.findall(r"^FAILED .*Route", report, re.MULTILINE))
    assert all(f"  {op}(" in report for op in ("Compress", "IndexScores", "TopK", "Attend"))
    assert "mlx-lm 0." in report and "/" not in report


def test_version(capsys):
    assert main(["--version"]) == 0
    assert re.fullmatch(r"dsv4-mlx \S+, mlx \d\S+, mlx-lm \S+\n", capsys.readouterr().out)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_a_prompt_and_a_text_file_are_read_alike(encoding, line_end, tmp_path, monkeypatch):
    data = f"Zoë{line_end}said".encode(encoding)
    (tmp_path / "text").write_bytes(data)
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data)))
    session = MagicMock()
    monkeypatch.setattr(generate, "session_from", lambda _: session)
    assert main(["generate", "-p", "-"]) == 0
    assert session.stream.call_args.args[0] == read_text(tmp_path / "text") == "Zoë\nsaid"
