"""mlx-lm, unpatched, through its own entry points."""

import http.client
import json
import math
import re
import socket
import subprocess
import sys
import time
import types
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import mlx.nn as nn
import mlx_lm
import pytest
from checkpoints import tiny
from mlx_lm.generate import BatchGenerator, generate_step, speculative_generate_step
from mlx_lm.models.cache import make_prompt_cache, trim_prompt_cache
from small_model import small_model, some_tokens

import dsv4_mlx
from dsv4_mlx.cache import tokens_of
from dsv4_mlx.cli import main

TEXT = "It is a truth universally acknowledged, that a single man in possession of a good fortune, "
TEXT += "must be in want of a wife. However little known the feelings or views of such a man"


@pytest.fixture(scope="module", autouse=True)
def _on_the_cpu():
    """Equal tokens are promised only in float32, which mlx-lm's loader gives on the CPU."""
    before = mx.default_device()
    mx.set_default_device(mx.cpu)
    dsv4_mlx.register()
    yield
    mx.set_default_device(before)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.make(tmp_path_factory.mktemp("tiny"), vocab_size=259)


@pytest.fixture(scope="module")
def loaded(folder):
    return mlx_lm.load(str(folder))


def greedy(model, prompt, count, **options):
    steps = generate_step(mx.array(prompt), model, max_tokens=count, **options)
    return [token for token, _ in steps]


def command(capsys, *arguments):
    capsys.readouterr()
    assert main(["mlx-lm", *map(str, arguments)]) == 0
    return capsys.readouterr().out


def test_generate_and_stream_generate_follow_the_cacheless_model(loaded):
    model, tokenizer = loaded
    prompt = tokenizer.encode(TEXT)[:125]
    stream = list(mlx_lm.stream_generate(*loaded, prompt, max_tokens=6, prefill_step_size=50))
    tokens = [response.token for response in stream]
    assert model(mx.array([prompt + tokens]))[0, 124:-1].argmax(-1).tolist() == tokens
    text = "".join(response.text for response in stream)
    assert mlx_lm.generate(*loaded, prompt, max_tokens=6) == text


def test_options_that_cannot_apply_change_nothing():
    model, prompt = small_model(), some_tokens(40)
    options = {"kv_bits": 4, "quantized_kv_start": 0, "max_kv_size": 8}
    assert greedy(model, prompt, 5, **options) == greedy(model, prompt, 5)


def test_batch_generate_with_and_without_earlier_caches(loaded):
    model, tokenizer = loaded
    prompts = [tokenizer.encode(TEXT)[start:stop] for start, stop in [(0, 126), (7, 8), (3, 38)]]
    caches = [make_prompt_cache(model) for _ in prompts]
    model(mx.array([prompts[2][:20] + [9] * 30]), caches[2])
    trim_prompt_cache(caches[2], 30)
    batch = mlx_lm.batch_generate(
        *loaded,
        [*prompts[:2], prompts[2][20:]],
        prompt_caches=caches,
        max_tokens=[4, 6, 2],
        prefill_step_size=64,
        return_prompt_caches=True,
        return_token_ids=True,
    )
    assert batch.token_ids == [greedy(model, p, n) for p, n in zip(prompts, [4, 6, 2], strict=True)]
    for cache, prompt, reply in zip(batch.caches, prompts, batch.token_ids, strict=True):
        assert tokens_of(cache) == prompt + reply


def test_rows_join_and_leave_a_running_batch():
    model = small_model()
    generator = BatchGenerator(model, prefill_batch_size=2, completion_batch_size=3)
    prompts, replies = [some_tokens(n, seed=n) for n in (124, 5, 127, 2, 30)], {}
    for number, prompt in enumerate(prompts):
        generator.insert([prompt], [9 - number])
        for response in generator.next()[1]:
            replies.setdefault(response.uid, []).append(response.token)
    while responses := generator.next_generated():
        for response in responses:
            replies.setdefault(response.uid, []).append(response.token)
    generator.close()
    assert replies == {n: greedy(model, prompt, 9 - n) for n, prompt in enumerate(prompts)}


@pytest.mark.parametrize("drafts", [3, 20])
def test_speculation_with_a_draft_model_changes_no_token(drafts):
    model, draft, prompt = small_model(), small_model(), some_tokens(120)
    draft.layers[2].attn.wo_b.weight *= 0.5
    steps = speculative_generate_step(
        mx.array(prompt), model, draft, max_tokens=24, num_draft_tokens=drafts
    )
    tokens, _, drafted = zip(*steps, strict=True)
    assert list(tokens) == greedy(model, prompt, 24)
    assert 0 < sum(drafted) < 24 * drafts // (drafts + 1)


def test_the_commands_cache_a_prompt_and_draft(folder, loaded, tmp_path, capsys):
    messages = [{"role": "user", "content": TEXT}]
    prompt = loaded[1].apply_chat_template(messages, add_generation_prompt=True)
    want = mlx_lm.generate(*loaded, prompt, max_tokens=5) + "\n"
    file, options = tmp_path / "prompt.safetensors", ["--max-tokens", 5, "--verbose", "false"]
    first, rest = TEXT[:138], TEXT[138:]  # Between words.
    command(
        capsys, "cache_prompt", "--model", folder, "--prompt", first, "--prompt-cache-file", file
    )
    assert (
        command(capsys, "generate", "--prompt-cache-file", file, "--prompt", rest, *options) == want
    )
    models = ["--model", folder, "--draft-model", folder]
    assert command(capsys, "generate", *models, "--prompt", TEXT, *options) == want


def test_perplexity(folder, loaded, capsys, monkeypatch):
    # The command reads its text only through the `datasets` package.
    datasets = types.SimpleNamespace(load_dataset=lambda *_, **__: [{"text": TEXT}])
    monkeypatch.setitem(sys.modules, "datasets", datasets)
    sizes = ["--num-samples", 2, "--sequence-length", 40]
    printed = command(capsys, "perplexity", "--model", folder, "--data-path", "text", *sizes)
    model, tokenizer = loaded
    tokens = mx.array(tokenizer.encode(TEXT)[:80]).reshape(2, 40)
    loss = nn.losses.cross_entropy(model(tokens[:, :-1], model.make_cache()), tokens[:, 1:])
    got = float(re.search(r"Perplexity: (\S+)", printed)[1])
    assert got == pytest.approx(math.exp(loss.mean()), rel=1e-3)


def test_an_unknown_command_is_one_message(capsys):
    assert main(["mlx-lm", "generat"]) == 2
    assert "'generate'" in capsys.readouterr().err


@pytest.fixture
def ask(folder):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    start = "import mlx.core as mx; mx.set_default_device(mx.cpu); import dsv4_mlx.__main__"
    arguments = ["mlx-lm", "server", "--model", str(folder), "--host", "127.0.0.1"]
    server = subprocess.Popen([sys.executable, "-c", start, *arguments, "--port", str(port)])

    def ask(prompt):
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)
        body = {"prompt": prompt, "max_tokens": 4, "temperature": 0, "logprobs": True}
        connection.request("POST", "/v1/completions", json.dumps(body))
        reply = json.load(connection.getresponse())
        connection.close()
        tokens = [each["id"] for each in reply["choices"][0]["logprobs"]["content"]]
        return tokens, reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    try:
        deadline = time.monotonic() + 120
        while server.poll() is None and time.monotonic() < deadline:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            time.sleep(0.1)
        yield ask
    finally:
        server.kill()
        server.wait()


def test_the_server_reuses_prefixes_at_any_distance_and_batches(ask, loaded):
    model, tokenizer = loaded
    assert ask(TEXT) == (greedy(model, tokenizer.encode(TEXT), 4), 0)
    prompts = [TEXT, TEXT[:-5] + "!", TEXT[:60] + "!", "Another"]
    with ThreadPoolExecutor(len(prompts)) as pool:
        replies, reused = zip(*pool.map(ask, prompts), strict=True)
    assert list(replies) == [greedy(model, tokenizer.encode(prompt), 4) for prompt in prompts]
    assert reused == tuple(len(tokenizer.encode(TEXT[:n])) for n in (-1, -5, 60, 0))
