"""Waiting, hanging up, and many clients at once."""

import asyncio
import gc
import itertools
import json
import random
import re
import signal
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import pytest
from scripted import (
    CHAT,
    COMPLETIONS,
    ROUTES,
    ScriptedSession,
    Server,
    demo_tokenizer,
    request_for,
    running,
    text_of,
    wait_until,
)
from small_model import small_model

import dsv4_mlx


def idle(server):
    return server.worker.load() == {"running": 0, "waiting": 0}


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("path", ROUTES)
def test_keep_alives_during_a_long_prefill(path, stream):
    session = ScriptedSession("Yes.")
    session.prefilled.clear()
    with running(session, keep_alive=0.02, thinking=False) as server:
        response = server.open(path, request_for(path, stream=stream)).getresponse()
        early = response.read1()
        assert response.status == 200 and early and not session.stats.generated_tokens
        session.prefilled.set()
        text = (early + response.read()).decode()
    events = [json.loads(line) for line in re.findall(r"^data: (\{.*)", text, re.MULTILINE)]
    assert text_of(path, events if stream else json.loads(text)) == "Yes."


def test_the_queue_is_bounded_and_a_hang_up_leaves_it():
    session = ScriptedSession("Yes.")
    session.prefilled.clear()
    with running(session, max_queue=2, max_concurrency=1, thinking=False) as server:
        held = []
        for waiting in range(3):
            held.append(server.open(CHAT, request_for(CHAT)))
            wait_until(lambda n=waiting: server.worker.load() == {"running": 1, "waiting": n})
        status, reply = server.ask(CHAT, request_for(CHAT))
        assert status == 429 and "Try again" in reply["error"]["message"]
        held[1].close()
        wait_until(lambda: server.ask("/health")[1]["waiting"] == 1)
        session.prefilled.set()
        assert [held[n].getresponse().status for n in (0, 2)] == [200, 200]
        assert session.calls == 2


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("during", ["prefill", "decode"])
def test_a_hang_up_cancels_the_work(during, stream):
    session = ScriptedSession("and so on " * 1000, pause=0.01)
    if during == "prefill":
        session.prefilled.clear()
    with running(session, thinking=False) as server:
        connection = server.open(CHAT, request_for(CHAT, stream=stream))
        wait_until(lambda: session.stats.generated_tokens if during == "decode" else session.calls)
        connection.close()
        wait_until(lambda: session.closed and idle(server), seconds=10)
    assert session.stats.generated_tokens < 1000


def test_a_request_with_many_prompts_takes_turns_with_the_others():
    order = []
    session = ScriptedSession(lambda text: order.append(text[-1]) or "Yes.")
    session.prefilled.clear()
    with running(session, max_concurrency=1, max_queue=2) as server:
        many = server.open(COMPLETIONS, {"prompt": list("abcd")})
        wait_until(lambda: session.calls)
        one = server.open(COMPLETIONS, {"prompt": "z"})
        wait_until(lambda: server.worker.load()["waiting"] == 2)
        session.prefilled.set()
        assert [each.getresponse().status for each in (many, one)] == [200, 200]
    assert "".join(order) == "abzcd"


def test_a_short_request_does_not_wait_for_a_long_reply():
    session = ScriptedSession(lambda text: "Yes." if "short" in text else itertools.repeat(99))
    with running(session, thinking=False, context=10**9, max_tokens=10**8) as server:
        long = server.open(CHAT, request_for(CHAT, stream=True)).getresponse()
        assert text_of(CHAT, server.ask(CHAT, request_for(CHAT, "short"))[1]) == "Yes."
        assert server.worker.load() == {"running": 1, "waiting": 0}
        long.close()


def test_a_fault_in_one_request_spares_the_next():
    with running(
        ScriptedSession(lambda text: str(1 // ("fine" in text))), thinking=False
    ) as server:
        assert server.ask(CHAT, request_for(CHAT, "broken"))[0] == 500
        assert text_of(CHAT, server.ask(CHAT, request_for(CHAT, "fine"))[1]) == "1"


def crowd(server, seed, check):
    """32 clients at once: a few send rubbish, a few hang up, and the rest `check` their reply."""

    def client(number):
        draw = random.Random(seed * 100 + number)
        path, text = draw.choice(ROUTES), f"client {seed}-{number} here"
        body = request_for(path, text, stream=draw.random() < 0.5, temperature=0)
        if number % 8 == 0:
            status, reply = server.ask(path, json.dumps(body).encode()[: draw.randrange(20)])
            assert status == 400 and "not JSON" in reply["error"]["message"]
        elif number % 8 == 1:
            server.open(path, body).close()
        elif number % 8 == 2:
            server.open(path, b"{", {"Content-Length": "99"}).close()
        else:
            status, reply = server.ask(path, body)
            assert status == 200
            check(path, text, text_of(path, reply))

    with ThreadPoolExecutor(32) as pool:
        list(pool.map(client, range(32)))
    wait_until(lambda: idle(server))


def connections():
    gc.collect()
    return sum(issubclass(type(thing), asyncio.Transport) for thing in gc.get_objects())


def test_32_clients_get_their_own_answers_and_leave_nothing_behind():
    def check(path, asked, answered):
        assert answered == asked

    session, sizes = ScriptedSession(lambda text: re.search(r"client \S+ here", text)[0]), []
    with running(session, thinking=False) as server:
        before = connections()
        tracemalloc.start()
        try:
            for seed in range(8):
                crowd(server, seed, check)
                # The event loop lets go of a connection some time after the worker is done with it.
                wait_until(lambda: connections() <= before)
                sizes.append(tracemalloc.get_traced_memory()[0])
        finally:
            tracemalloc.stop()
    # 160 more requests: a kilobyte kept of each would show.
    assert sizes[-1] - sizes[2] < 160_000


def test_32_clients_share_a_real_session():
    tokenizer, answers, sizes = demo_tokenizer(), {}, []
    model = small_model(vocab_size=len(tokenizer))

    def keep(path, asked, answered):
        answers[path, asked] = answered

    with running(dsv4_mlx.Session(model, tokenizer), thinking=False, max_tokens=2) as server:
        for seed in range(2):
            crowd(server, seed, keep)
            # Until its next look-up, the prefix cache holds however many replies ended last.
            server.ask(COMPLETIONS, {"prompt": f"alone {seed}"})
            wait_until(lambda: idle(server))
            gc.collect()
            sizes.append(mx.get_active_memory())
    assert sizes[1] <= 1.02 * sizes[0]
    for (path, asked), answered in list(answers.items())[-10:]:
        prompt = asked if path == COMPLETIONS else [{"role": "user", "content": asked}]
        options = {} if path == COMPLETIONS else {"enable_thinking": False}
        alone = dsv4_mlx.Session(model, tokenizer)
        assert answered == alone.generate(prompt, max_tokens=2, **options)
    assert len(set(answers.values())) > 1


def test_the_command_keeps_prefixes_across_a_restart(tmp_path):
    command = [sys.executable, "-m", "dsv4_mlx", "serve", "--port", "0", "--cache-dir", tmp_path]
    body = request_for(CHAT, "It was a fine morning. " * 60, max_tokens=3, temperature=0)
    replies = []
    for _ in range(2):
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            try:
                line = next(line for line in process.stderr if line.startswith("Serving"))
                assert "http://127.0.0.1:" in line
                replies.append(Server(int(line.rpartition(":")[2]), None, None).ask(CHAT, body)[1])
            finally:
                process.send_signal(signal.SIGTERM)
            assert process.wait(30) == 0
    first, second = (reply["usage"] for reply in replies)
    assert first["prompt_tokens_details"]["cached_tokens"] == 0
    assert second["prompt_tokens_details"]["cached_tokens"] == second["prompt_tokens"] - 1
    assert text_of(CHAT, replies[0]) == text_of(CHAT, replies[1]) != ""
