"""Hub ids, through the real client. Its transport is a function here, so no socket is opened."""

import hashlib
import json
import re
import shutil
import sys
import time

import huggingface_hub as hub
import pytest
from checkpoints import gguf_files, packs, tiny
from huggingface_hub.utils import _http

import dsv4_mlx
from dsv4_mlx import Error
from dsv4_mlx.checkpoint import catalogue
from dsv4_mlx.checkpoint import hub as our_hub
from dsv4_mlx.checkpoint.folder import parts_of
from dsv4_mlx.checkpoint.sources import locate
from dsv4_mlx.cli import main

COMMIT = "c" * 40
# Whichever HTTP library this version of the client is built on.
httpx = sys.modules[type(_http.default_client_factory()).__module__.split(".")[0]]


class FakeHub:
    def __init__(self, root):
        self.root, self.online, self.downloads, self.sent = root, True, set(), 0
        self.ranges, self.commit, self.gated, self.delay = True, COMMIT, False, 0

    def __call__(self, request):
        if not self.online:
            raise httpx.NetworkError("no route")
        if self.delay:
            time.sleep(self.delay)
            raise httpx.ReadTimeout(f"timed out after {request.extensions['timeout']['read']} s")
        path = request.url.path
        match = re.match(
            r"(?:/api/models)?/([\w-]+/[\w.-]+)(?:/(revision|tree|resolve)/([^/]+))?/?", path
        )
        if match is None or not (folder := self.root / match[1]).is_dir():
            return httpx.Response(404, headers={"X-Error-Code": "RepoNotFound"})
        if match[3] not in (None, "main", "v1", self.commit):
            return httpx.Response(404, headers={"X-Error-Code": "RevisionNotFound"})
        if match[2] == "resolve" and self.gated:
            return httpx.Response(403, headers={"X-Error-Code": "GatedRepo"})
        if match[2] == "resolve":
            return self._file(request, folder, path[match.end() :])
        files = [p for p in folder.rglob("*") if p.is_file()]
        sizes = {str(p.relative_to(folder)): p.stat().st_size for p in files}
        if match[2] == "tree":
            tree = [{"type": "file", "path": n, "size": s, "oid": "0"} for n, s in sizes.items()]
            return httpx.Response(200, json=tree)
        siblings = [{"rfilename": name, "size": size} for name, size in sizes.items()]
        return httpx.Response(200, json={"id": match[1], "sha": self.commit, "siblings": siblings})

    def _file(self, request, folder, name):
        data = (folder / name).read_bytes()
        headers = {"ETag": hashlib.sha256(data).hexdigest(), "X-Repo-Commit": self.commit}
        if request.method == "HEAD":
            return httpx.Response(200, headers=headers | {"Content-Length": str(len(data))})
        if not self.ranges and "Range" in request.headers:
            return httpx.Response(200, headers=headers, content=self._stream(data))
        if span := re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers.get("Range", "")):
            data = data[int(span[1]) : int(span[2]) + 1]
        else:
            self.downloads.add(name)
        self.sent += len(data)
        return httpx.Response(206 if span else 200, headers=headers, content=data)

    def _stream(self, data):
        self.sent += len(data)
        yield data


@pytest.fixture(scope="module")
def repositories(tmp_path_factory):
    root = tmp_path_factory.mktemp("hub")
    release = tiny.make(root / "org" / "release")
    (release / "custom.py").write_text("raise SystemExit")
    (release / "model-unlisted.safetensors").write_text("not in the index")
    tiny.make(root / "org" / "dspark", **tiny.DSPARK)
    (quants := root / "org" / "quants" / "Q2 [new]").mkdir(parents=True)
    gguf_files.write_split(quants / "flash-Q2", *gguf_files.small(), seed=1)
    gguf_files.write(quants.parent / "flash-Q4.gguf", *gguf_files.small(), seed=2)
    gguf_files.write(quants.parent / "flash-Q4.gguf.old.gguf", *gguf_files.small())
    return root


@pytest.fixture
def fake(repositories, tmp_path, monkeypatch):
    fake = FakeHub(repositories)
    settings = {
        "HF_HUB_CACHE": str(tmp_path / "cache"),
        "HF_HUB_OFFLINE": False,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        "HF_HUB_DISABLE_TELEMETRY": True,
    }
    for name, value in settings.items():
        monkeypatch.setattr(hub.constants, name, value)
    transport = httpx.MockTransport(fake)
    hub.set_client_factory(lambda: httpx.Client(transport=transport, follow_redirects=True))
    yield fake
    hub.set_client_factory(_http.default_client_factory)


def test_a_release_brings_only_what_it_needs_and_then_works_offline(fake):
    local = dsv4_mlx.load_model(fake.root / "org" / "release")
    model, _ = dsv4_mlx.load("org/release", revision="v1")
    assert tiny.same_parameters(model, local)
    assert "tokenizer.json" in fake.downloads
    assert not {"custom.py", "model-unlisted.safetensors"} & fake.downloads
    fake.online = False
    assert tiny.same_parameters(dsv4_mlx.load("org/release", revision="v1")[0], local)
    with pytest.raises(Error, match=r"Cannot fetch org/quants.*no route"):
        dsv4_mlx.load("org/quants")


@pytest.mark.parametrize("pattern", ["q2", "*Q2*.gguf", "Q2 [new]/flash-Q2-00002-of-00003.gguf"])
def test_a_pattern_brings_the_parts_of_one_file(fake, pattern):
    local = dsv4_mlx.load_model(fake.root / "org" / "quants" / "Q2 [new]")
    assert tiny.same_parameters(dsv4_mlx.load_model(f"org/quants:{pattern}"), local)
    assert fake.downloads == {f"Q2 [new]/flash-Q2-0000{n}-of-00003.gguf" for n in (1, 2, 3)}
    fake.online = False
    assert tiny.same_parameters(dsv4_mlx.load_model(f"org/quants:{pattern}"), local)


def test_an_exact_name_beats_a_longer_one(fake):
    dsv4_mlx.load_model("org/quants:flash-Q4.gguf")
    assert fake.downloads == {"flash-Q4.gguf"}


@pytest.mark.parametrize(
    ("source", "revision", "message"),
    [
        ("org/quants", None, r"3 GGUF models. Choose one:\n  org/quants:Q2.*\n.*flash-Q4.gguf  \("),
        ("org/quants:q4", None, "2 GGUF models matching 'q4'"),
        ("org/quants:q8", None, r"no GGUF models matching 'q8'. Choose one:\n.*Q2"),
        ("org/release:q2", None, r"no \.gguf files"),
        ("org/absent", None, "org/absent is neither a path here nor a repository"),
        ("org/release", "v9", "no revision 'v9'"),
    ],
)
def test_refusals_download_nothing(fake, source, revision, message):
    with pytest.raises(Error, match=message):
        dsv4_mlx.load_model(source, revision=revision)
    assert not fake.downloads


def test_a_model_too_large_is_refused_before_its_download(fake, monkeypatch):
    monkeypatch.setenv("DSV4_MEMORY_GB", "0.001")
    with pytest.raises(Error, match="org/release needs"):
        dsv4_mlx.load("org/release")
    assert fake.downloads == {"config.json", tiny.INDEX}


def test_tensors_that_are_not_loaded_do_not_count_against_memory(fake, monkeypatch):
    files = sum(p.stat().st_size for p in (fake.root / "org" / "dspark").glob("*.safetensors"))
    monkeypatch.setenv("DSV4_MEMORY_GB", str(0.99 * files / 1e9))
    assert len(dsv4_mlx.load_model("org/dspark").layers) == 3


def test_a_mirror_that_ignores_ranges_is_refused_before_it_sends_the_file(fake, capsys):
    fake.ranges = False
    assert main(["info", "org/quants:flash-Q4.gguf"]) != 0
    assert "does not send parts of files" in capsys.readouterr().err
    assert fake.sent == 0


@pytest.mark.parametrize("source", ["org/release", "org/quants:flash-Q4.gguf"])
def test_info_reads_only_headers(fake, source, capsys):
    assert main(["info", source, "--json"]) == 0
    remote = json.loads(capsys.readouterr().out)
    assert main(["info", str(fake.root / source.replace(":", "/")), "--json"]) == 0
    assert remote | {"model": ""} == json.loads(capsys.readouterr().out) | {"model": ""}
    assert fake.sent < remote["file_bytes"] / 2


@pytest.mark.parametrize("source", ["org/release", "org/quants:q2"])
def test_a_new_commit_leaves_the_cached_weights_loadable_offline(fake, source):
    before = dsv4_mlx.load_model(source)
    fake.commit = "d" * 40
    if source == "org/release":
        assert main(["info", source]) == 0
    else:
        dsv4_mlx.load_model("org/quants:flash-Q4.gguf")
    fake.online = False
    assert tiny.same_parameters(dsv4_mlx.load_model(source), before)
    with pytest.raises(Error, match="no route"):
        dsv4_mlx.load_model(source, revision="v1")


@pytest.mark.parametrize("source", ["org/release", "org/quants:flash-Q4.gguf"])
@pytest.mark.parametrize("fate", ["gone", "gated"])
def test_a_cached_model_outlives_its_repository(fake, source, fate, tmp_path, capsys):
    before = dsv4_mlx.load_model(source)
    fake.commit, fake.gated = "d" * 40, fate == "gated"
    fake.root = fake.root if fake.gated else tmp_path
    assert tiny.same_parameters(dsv4_mlx.load_model(source), before)
    assert "Using the copy downloaded earlier, of commit ccccccc" in capsys.readouterr().err
    assert main(["info", source]) == 0
    with pytest.raises(Error, match="is gated" if fake.gated else "nor a repository"):
        dsv4_mlx.load_model("org/quants:q2")


def test_a_silent_hub_is_announced_and_given_up_on(fake, monkeypatch, capsys):
    monkeypatch.setattr(our_hub, "_PATIENCE", 0)
    monkeypatch.setattr(hub.constants, "HF_HUB_ETAG_TIMEOUT", 7)
    fake.delay = 0.3
    with pytest.raises(Error, match="timed out after 7 s"):
        dsv4_mlx.load_model("org/release")
    assert "Waiting for the hub to list org/release" in capsys.readouterr().err


def test_a_download_is_announced_and_must_fit_the_disk(fake, monkeypatch, capsys):
    source, usage = "org/quants:flash-Q4.gguf", shutil.disk_usage(fake.root)
    size = (fake.root / source.replace(":", "/")).stat().st_size
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=free))
    free = size - 1
    with pytest.raises(Error, match=r"MB to download.*MB free.*HF_HUB_CACHE"):
        dsv4_mlx.load_model(source)
    assert not fake.downloads
    free = size
    dsv4_mlx.load_model(source)
    assert f"Downloading {size / 1e6:.1f} MB from org/quants" in capsys.readouterr().err
    # A file that a new commit leaves unchanged takes no more room.
    free, fake.commit = 0, "d" * 40
    dsv4_mlx.load_model(source)
    assert "Downloading" not in capsys.readouterr().err.replace("Downloading bytes", "")


def test_a_hub_id_names_the_chat_format_as_a_folder_does(fake, tmp_path):
    shutil.copytree(fake.root / "org" / "release", tmp_path / "org" / "Flash-0731-4bit")
    fake.root = tmp_path
    for fake.online in (True, False):
        _, tokenizer = dsv4_mlx.load("org/Flash-0731-4bit", lazy=True)
        assert tokenizer.chat_template.release.name == "v4-0731"


def test_an_omlx_pack_brings_its_engram_folder(fake, golden, tmp_path):
    release, fake.root = golden("v41-text").folder, tmp_path
    packs.omlx(tmp_path / "org" / "pack", release, tiny.read(release))
    assert (
        dsv4_mlx.load_model("org/pack").ngrams.digest == dsv4_mlx.load_model(release).ngrams.digest
    )


def test_a_short_name_brings_its_drafter_when_something_drafts(fake, tmp_path, monkeypatch):
    listed, release = catalogue.CATALOGUE["flash-4bit"], tiny.make(tmp_path / "release")
    tensors, fake.root = tiny.read(release).values(), tmp_path / "hub"
    for repo in (listed.source, listed.drafter):
        (fake.root / repo).mkdir(parents=True)
    packs.write(fake.root / listed.source, release, [t for t in tensors if "mtp." not in t.name])
    head = [t for t in tensors if "mtp." in t.name]
    tiny.write(fake.root / listed.drafter, head, {"model_type": "deepseek_v4_mtp"})
    model, tokenizer = dsv4_mlx.load("flash-4bit")
    fake.downloads.clear()
    monkeypatch.setenv("DSV4_MEMORY_GB", "0.001")
    with pytest.warns(RuntimeWarning, match="without drafts"):
        dsv4_mlx.Session(model, tokenizer)
    assert "model.safetensors" not in fake.downloads
    monkeypatch.delenv("DSV4_MEMORY_GB")
    want = dsv4_mlx.load_model(release).mtp[0]
    assert tiny.same_parameters(dsv4_mlx.Session(model, tokenizer)._drafter, want)
    fake.online = False
    assert tiny.same_parameters(dsv4_mlx.Session(*dsv4_mlx.load("flash-4bit"))._drafter, want)
    # A folder of that name comes first.
    monkeypatch.chdir(tmp_path)
    (tmp_path / "flash-4bit").symlink_to(release)
    assert dsv4_mlx.load_model("flash-4bit").mtp


DS4 = "antirez/deepseek-v4-gguf:DeepSeek-V4-"
DS4_41 = "antirez/deepseek-v4.1-flash-gguf:DeepSeek-V4.1-Flash-"
Q8, F16 = "AProjQ8-SExpQ8-OutQ8", "F16HC-F16Compressor-F16Indexer-Q8Attn-Q8Shared-Q8Out"
# The files' names in ds4's download script, by short name or by a part that picks each out.
PUBLISHED = {
    "flash-q2": f"{DS4}Flash-IQ2XXS-w2Q2K-{Q8}-chat-v2-imatrix-0731.gguf",
    "flash-q2-q4": f"{DS4}Flash-Layers37-42Q4KExperts-OtherExpertLayersIQ2XXSGateUp-Q2KDown-{Q8}"
    "-chat-v2-imatrix-fixed-0731.gguf",
    "flash-mxfp4": f"{DS4}Flash-MXFP4Experts-{F16}-chat-v2-mxfp4-0731.gguf",
    "pro-q2": f"{DS4}Pro-IQ2XXS-w2Q2K-{Q8}-Instruct-imatrix-0813.gguf",
    f"{DS4}Flash-Q4KExperts*0731*": f"{DS4}Flash-Q4KExperts-{F16}-chat-v2-imatrix-0731.gguf",
    f"{DS4}Flash-Vision-Exp-IQ2XXS": f"{DS4}Flash-Vision-Exp-IQ2XXS-w2Q2K-{Q8}.gguf",
}


def test_ds4_s_published_files_load_by_name_with_0731_s_chat_format(fake, tmp_path):
    spec = json.loads((fake.root / "org" / "release" / "tokenizer.json").read_bytes())
    (metadata, tensors), fake.root = gguf_files.small(), tmp_path
    (tmp_path / DS4.partition(":")[0]).mkdir(parents=True)
    stand_in = gguf_files.write(tmp_path / "m", metadata | gguf_files.tokenizer_keys(spec), tensors)
    for source in PUBLISHED.values():
        (tmp_path / source.replace(":", "/")).symlink_to(stand_in)
    for name, source in PUBLISHED.items():
        assert locate(name).gguf == source.partition(":")[2]
        assert dsv4_mlx.load(name, lazy=True)[1].chat_template.release.name == "v4-0731"


def test_info_counts_a_short_name_s_drafter(fake, tmp_path, capsys):
    source, fake.root = PUBLISHED["flash-q2"], tmp_path
    (path := tmp_path / source.replace(":", "/")).parent.mkdir(parents=True)
    gguf_files.write(path, *gguf_files.small())
    for name, drafter in {"flash-q2": "DSpark", source: None}.items():
        assert main(["info", name, "--json"]) == 0
        assert json.loads(capsys.readouterr().out)["drafter"] == drafter


def test_the_other_published_ggufs_are_found_among_their_neighbours(fake, tmp_path):
    unsloth, stem = "unsloth/DeepSeek-V4.1-Flash-1017-GGUF:", "DeepSeek-V4.1-Flash-1017-UD"
    wanted = {
        "v41-q2": f"{DS4_41}1017-IQ2_XXS-Q2_K-imatrix.gguf",
        f"{DS4_41}1017-MXFP4": f"{DS4_41}1017-MXFP4-experts-00001-of-00009.gguf",
        f"{DS4}Pro-Q4K": f"{DS4}Pro-Q4K-Layers00-30.gguf",
        f"{unsloth}UD-IQ1_M": f"{unsloth}UD-IQ1_M/{stem}-IQ1_M-00001-of-00005.gguf",
        f"{unsloth}UD-IQ2_XXS": f"{unsloth}UD-IQ2_XXS/{stem}-IQ2_XXS-00001-of-00006.gguf",
    }
    others = [f"{DS4_41}{name}" for name in ("Q4.gguf.part1", "Q4.gguf.part2", "Vision.gguf")]
    fake.root = tmp_path
    for source in [*wanted.values(), *others, f"{unsloth}mmproj-BF16.gguf"]:
        for part in parts_of(source.replace(":", "/")):
            (tmp_path / part).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / part).touch()
    for name, source in wanted.items():
        assert locate(name).gguf == source.partition(":")[2]
    with pytest.raises(Error, match="joined first"):
        locate(f"{DS4_41}Q4.gguf")
