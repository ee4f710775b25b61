"""The agent's tools, with no model."""

import os
import random
import time

import pytest

from dsv4_mlx.agent import files, shell
from dsv4_mlx.agent.tools import Tools
from dsv4_mlx.agent.workspace import Workspace
from dsv4_mlx.errors import Error, Interrupted


@pytest.fixture
def root(tmp_path):
    (tmp_path / "work").mkdir()
    return tmp_path / "work"


@pytest.fixture
def prepare(root):
    tools = Tools(Workspace(root), lambda: None)
    return lambda name, **arguments: tools.prepare(name, arguments)


@pytest.fixture
def use(prepare):
    return lambda name, **arguments: prepare(name, **arguments).run()


SOURCE, FIXED = "# café\nx = 1\ny = 2\nz = 3\n", "# café\nx = 1\nw = 0\ny = 5\nz = 3\n"
SAVED_AS = {
    "plain": str.encode,
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "a byte order mark and CRLF": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "no last line end": lambda text: text.rstrip().encode(),
    "Latin-1": lambda text: text.encode("latin-1"),
    "mixed line ends": lambda text: text.replace("1\n", "1\r\n").encode(),
}


@pytest.mark.parametrize("saved", SAVED_AS.values(), ids=SAVED_AS)
def test_an_edit_keeps_the_rest_byte_for_byte(root, prepare, use, saved):
    (path := root / "a.py").write_bytes(saved(SOURCE))
    path.chmod(0o751)
    shown = use("read", path="a.py")
    assert shown.startswith("1\t# caf") and shown.endswith("\n2\tx = 1\n3\ty = 2\n4\tz = 3")
    assert use("search", pattern="^y = 2$") == "a.py:3:y = 2"
    action = prepare("edit", path="a.py", old="x = 1\ny = 2", new="x = 1\nw = 0\ny = 5")
    assert [line for line in action.preview if line[0] in "+-"] == ["-y = 2", "+w = 0", "+y = 5"]
    assert path.read_bytes() == saved(SOURCE)
    action.run()
    assert path.read_bytes() == saved(FIXED)
    assert path.stat().st_mode & 0o777 == 0o751 and os.listdir(root) == ["a.py"]


def test_an_edit_of_random_text_changes_only_what_was_named(root, use):
    choose = random.Random(0)
    parts = ["a", "é", "\\1", " ", "\t", "\n", "\r\n", "\r", "\f", "\u2028", "\ufeff", "\udce9"]
    for _ in range(60):
        start, end = ("".join(choose.choices(parts, k=choose.randrange(12))) for _ in "ab")
        before, after = (f"{start}{w}{end}".encode(errors="surrogateescape") for w in ("(X", "\\1"))
        (root / "a").write_bytes(before)
        use("edit", path="a", old="(X", new="\\1")
        assert (root / "a").read_bytes() == after


def test_a_whole_write_keeps_the_line_ends_and_the_mark(root, use):
    (root / "a").write_bytes(b"\xef\xbb\xbfold\r\n")
    use("write", path="a", content="one\ntwo\n")
    use("edit", path="a", old="\ntwo", new="\n2\n3")
    assert (root / "a").read_bytes() == b"\xef\xbb\xbfone\r\n2\r\n3\r\n"


@pytest.mark.parametrize(
    ("data", "old", "new", "cause"),
    [
        (b"aaa", "aa", "b", "more than once"),
        (b"abc", "x", "y", "not in the file"),
        (b"abc", "", "y", "empty"),
        (b"caf\xe9 x", "x", "é", "not UTF-8"),
        ("x".encode("utf-16"), "x", "y", "UTF-16"),
    ],
)
def test_an_edit_in_doubt_is_refused(root, use, data, old, new, cause):
    (root / "a").write_bytes(data)
    with pytest.raises(Error, match=cause):
        use("edit", path="a", old=old, new=new)
    assert (root / "a").read_bytes() == data


def test_replace_all(root, use):
    (root / "a").write_text("x y x")
    use("edit", path="a", old="x", new="xx", replace_all=True)
    assert (root / "a").read_text() == "xx y xx"


def test_a_file_that_changed_since_the_diff_is_left_alone(root, prepare):
    (root / "a").write_text("one")
    action = prepare("write", path="a", content="two")
    (root / "a").write_text("the user's")
    with pytest.raises(Error, match="changed meanwhile"):
        action.run()
    assert (root / "a").read_text() == "the user's"


def test_a_failed_write_leaves_the_file_whole(root, use, monkeypatch):
    def full(_):
        raise OSError("No space left on device")

    (root / "a").write_text("one")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        use("write", path="a", content="two")
    assert (root / "a").read_text() == "one" and os.listdir(root) == ["a"]


def test_file_tools_stay_inside_the_folder(root, use):
    (outside := root.parent / "work2").mkdir()
    (outside / "private").write_text("secret")
    links = {"out": outside, "file": outside / "private", "dangling": outside / "new"}
    for name, target in (links | {"loop": "loop"}).items():
        (root / name).symlink_to(target)
    paths = ["../work2/private", str(outside / "private"), "out/private", "out/new", *links]
    for path in (*paths, "loop/../out/private"):
        for name, more in [("read", {}), ("list", {}), ("write", {"content": "x"})]:
            with pytest.raises(Error, match=r"outside|not a usable path"):
                use(name, path=path, **more)
    assert use("search", pattern="secret") == "[No matches]"
    assert use("list", glob="private") == "[No files]"
    assert os.listdir(outside) == ["private"] and (outside / "private").read_text() == "secret"


def test_a_link_inside_the_folder_stays_a_link(root, use):
    use("write", path="docs/a.md", content="one")
    (root / "link").symlink_to("docs/a.md")
    use("edit", path="link", old="one", new="two")
    assert (root / "link").is_symlink() and (root / "docs/a.md").read_text() == "two"


def test_what_may_not_be_written_or_read(root, use):
    (root / "locked").touch(0o444)
    os.mkfifo(root / "pipe")
    for path, cause in [(".Git/config", "git"), ("locked", "read-only"), ("pipe", "regular")]:
        with pytest.raises(Error, match=cause):
            use("write", path=path, content="x")
    assert use("search", pattern="x") == "[No matches]"


def test_list_and_search_skip_what_git_ignores(root, use):
    for path in ("a.py", "a.log", "build/b.py", "src/c.py", "src/keep.log"):
        use("write", path=path, content="word\n")
    (root / ".gitignore").write_bytes(b"\xef\xbb\xbf*.log\r\nbuild/\r\n")
    (root / "src/.gitignore").write_text("!keep.log")
    assert use("list") == ".gitignore\na.py\nsrc/"
    assert use("list", glob="*.py") == "a.py\nsrc/c.py"
    assert use("search", pattern="wo.d", path="src") == "src/c.py:1:word\nsrc/keep.log:1:word"
    assert use("list", path="build") == "build/b.py"


def test_a_long_file_is_read_in_parts(root, use):
    (root / "a").write_text("".join(f"line {n}\n" for n in range(1, 5001)))
    *lines, rest = use("read", path="a").split("\n")
    assert sum(map(len, lines)) < files.MAX_CHARACTERS and f"start_line {len(lines) + 1}]" in rest
    assert use("read", path="a", start_line=5000) == "5000\tline 5000"
    assert use("search", pattern="line").endswith("Narrow the path or the pattern]")


@pytest.mark.parametrize(
    ("name", "arguments", "cause"),
    [
        ("bash", {}, "no tool"),
        ("read", {}, "needs the parameter path"),
        ("read", {"file": "a"}, "no parameter 'file'"),
        ("read", {"path": "a"}, "does not exist"),
        ("read", {"path": "a\0"}, "not a usable path"),
        ("read", {"path": "a", "start_line": 0}, "at least 1"),
        ("shell", {"command": ["ls"]}, "a string"),
        ("search", {"pattern": "("}, "not a regular expression"),
    ],
)
def test_bad_arguments_are_named(use, name, arguments, cause):
    with pytest.raises(Error, match=cause):
        use(name, **arguments)


def test_a_command_s_output_is_bounded(root, use):
    assert use("shell", command="pwd; cat; echo no >&2; exit 3") == f"{root}\nno\n[Exit status 3]"
    result = use("shell", command="seq 200000")
    assert result.startswith("1\n2\n") and result.endswith("\n200000\n[Exit status 0]")
    assert "bytes left out" in result and len(result) < 2 * shell.KEPT_BYTES + 100


@pytest.mark.parametrize("ending", ["timeout", "user"])
def test_a_command_is_stopped_with_what_it_started(root, ending):
    def check():
        if not (root / "ready").exists():
            time.sleep(0.2)
        elif ending == "user":
            raise Interrupted

    child = "trap 'touch stopped; exit' TERM; echo began; touch ready; sleep 30 & wait"
    result = shell.run(f"({child}) & wait", root, 1 if ending == "timeout" else 30, check)
    assert result.startswith("began\n") and ending in result and (root / "stopped").exists()
