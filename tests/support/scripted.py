"""A stand-in for `Session` that says what it is told to, and a real server around a session."""

import functools
import http.client
import json
import threading
import time
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from types import SimpleNamespace

import mlx.core as mx
import numpy as np

import dsv4_mlx
from dsv4_mlx.backend import Backend
from dsv4_mlx.engine.generation import Generation
from dsv4_mlx.engine.prompts import Encoded
from dsv4_mlx.engine.reply import Reply
from dsv4_mlx.engine.stats import Stats
from dsv4_mlx.serve.app import bind, serving
from dsv4_mlx.serve.settings import Settings
from dsv4_mlx.text import releases
from dsv4_mlx.text.chat import OPTIONS, encode_chat
from dsv4_mlx.text.tokenizer import from_json

DEMO = Path(dsv4_mlx.__file__).parent / "demo"
QUESTION = {"role": "user", "content": "Will it rain?"}
WEATHER = {
    "name": "weather",
    "description": "The forecast",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}, "days": {}}},
}
ROUTES = CHAT, RESPONSES, MESSAGES, COMPLETIONS = (
    "/v1/chat/completions",
    "/v1/responses",
    "/v1/messages",
    "/v1/completions",
)
ARGUMENTS = {"city": 'Zürich "北"\n<b>', "days": [1, 2]}


@functools.cache
def demo_tokenizer():
    """The demo's, with the tokens that only V4.1 and the tasks use."""
    spec = json.loads((DEMO / "tokenizer.json").read_bytes())
    last = spec["added_tokens"][-1]
    for n, token in enumerate([releases.SYSTEM, releases.IMAGE, releases.TASKS["action"]], 1):
        spec["added_tokens"].append(last | {"id": last["id"] + n, "content": token})
    return from_json(spec, {}, None, "demo")


def ids_of(text):
    """With the control tokens that it spells."""
    return demo_tokenizer().encode(text, add_special_tokens=False)


def request_for(path, text="Will it rain?", tools=False, **more):
    """The same question in the shape of any route."""
    body = {"messages": [{"role": "user", "content": text}]}
    tool = {"type": "function", "function": WEATHER}
    if path == COMPLETIONS:
        body = {"prompt": text}
    elif path == RESPONSES:
        body, tool = {"input": text}, {"type": "function", **WEATHER}
    elif path == MESSAGES:
        tool = {"name": "weather", "input_schema": WEATHER["parameters"]}
    return body | ({"tools": [tool]} if tools else {}) | more


def text_of(path, reply):
    """The answer's text in a reply of any route, whole or as a list of events."""
    if isinstance(reply, list):
        if path == MESSAGES:
            return "".join(event.get("delta", {}).get("text", "") for event in reply)
        if path == RESPONSES:
            return "".join(e["delta"] for e in reply if e["type"] == "response.output_text.delta")
        return "".join(text_of(path, chunk) for chunk in reply)
    if path == MESSAGES:
        return "".join(block.get("text", "") for block in reply["content"])
    if path == RESPONSES:
        return "".join(i["content"][0]["text"] for i in reply["output"] if i["type"] == "message")
    (choice,) = reply["choices"]
    if path == COMPLETIONS:
        return choice["text"]
    return (choice.get("message") or choice["delta"]).get("content") or ""


def call_text(release=releases.PREVIEW, days="[1, 2]", count=1):
    parameter = release.parameter
    call = (
        f'<{release.invoke} name="weather">\n'
        f'<{parameter} name="city" string="true">{ARGUMENTS["city"]}</{parameter}>\n'
        f'<{parameter} name="days" string="false">{days}</{parameter}>\n'
        f"</{release.invoke}>\n"
    )
    return f"\n\n<{release.calls}>\n{call * count}</{release.calls}>"


class ScriptedSession:
    """`script(prompt text)` gives the reply, as text or as ids. Its end is added."""

    def __init__(self, script, cached=3, pause=0.0):
        self.script = script if callable(script) else lambda _: script
        self.tokenizer, self.cached, self.pause = demo_tokenizer(), cached, pause
        self.stats, self.prompt, self.options = Stats(), None, None
        self.calls = self.closed = 0
        self.prefilled = threading.Event()
        self.prefilled.set()
        self.model = SimpleNamespace(backend=Backend(), streaming=None)

    def _warm_up(self, rows=1):
        """It has no kernels to prepare."""

    def _scheduler(self, most):
        return ScriptedScheduler(self, most)

    def _encode(self, prompt, chat):
        return Encoded(np.array(encode_chat(self.tokenizer, prompt, **chat) if chat else prompt))

    def _generation(self, prompt, picker, max_tokens, stop, score_prompt):
        return Generation(self.model, None, prompt, picker, Reply(self.tokenizer, stop, max_tokens))

    def reply_to(self, prompt):
        self.prompt = prompt
        tokens = self.script(self.prompt_text)
        return chain(
            ids_of(tokens) if isinstance(tokens, str) else tokens, [self.tokenizer.eos_token_id]
        )

    @property
    def prompt_text(self):
        return self.tokenizer.decode(self.prompt)

    def stream(self, prompt, *, max_tokens, progress, stop=(), **options):
        if isinstance(prompt[0], dict):
            chat = {name: options.pop(name) for name in (*OPTIONS, "_reply_start") & options.keys()}
            prompt = encode_chat(self.tokenizer, prompt, **chat)
        self.prompt, self.options = prompt, options | {"max_tokens": max_tokens}
        self.stats, self.calls = Stats(len(prompt), self.cached), self.calls + 1
        try:
            for _ in range(4000):
                progress(0, len(prompt))
                if self.prefilled.wait(0.005):
                    break
            reply = Reply(self.tokenizer, stop, max_tokens)
            for token in self.reply_to(prompt):
                if self.pause:
                    time.sleep(self.pause)
                self.stats.generated_tokens += 1
                yield (piece := reply.add([token]))
                if piece.finish_reason:
                    break
        finally:
            self.closed += 1


class ScriptedScheduler:
    """Where a constraint forbids the script's token, it takes the last that is allowed, and asks
    the script how to go on from there."""

    def __init__(self, session, most):
        self.session, self.most, self.replies = session, most, {}

    def has_room(self, longest):
        return len(self.replies) < self.most

    def add(self, generation):
        session = self.session
        generation._started, generation.stats.cached_tokens = time.perf_counter(), session.cached
        self.replies[generation], session.stats = None, generation.stats
        session.calls += 1

    def cancel(self, generation):
        generation.finished = True
        del self.replies[generation]
        self.session.closed += 1

    def close(self):
        for generation in list(self.replies):
            self.cancel(generation)

    def step(self):
        if not self.session.prefilled.wait(0.005):
            return
        time.sleep(self.session.pause)
        for generation in list(self.replies):
            try:
                generation.add([self._next_token(generation)], [])
            except Exception as error:
                generation.fail(error)
            if generation.finished:
                self.cancel(generation)

    def _next_token(self, generation):
        picker, ids = generation.picker, mx.arange(len(self.session.tokenizer))
        if self.replies[generation] is None:
            self.replies[generation] = self.session.reply_to(list(generation.tokens))
        token = wanted = next(self.replies[generation])
        if picker.stepwise:
            token = picker.adjust((ids / ids.size + (ids == wanted))[None]).argmax().item()
        if token != wanted:
            self.replies[generation] = None
        picker.accept(token)
        return token


def settings(**changes):
    return Settings(**{"name": "toy", "release": releases.PREVIEW, "context": 4096} | changes)


def wait_until(condition, seconds=20):
    end = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < end, "it did not happen in time"
        time.sleep(0.005)


class Server:
    def __init__(self, port, session, worker):
        self.port, self.session, self.worker = port, session, worker
        self.url = f"http://127.0.0.1:{port}"

    def open(self, path, body=None, headers=None):
        """A connection whose request has been sent."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, data, headers or {})
        return connection

    def ask(self, path, body=None, headers=None):
        connection = self.open(path, body, headers)
        try:
            response = connection.getresponse()
            text = response.read().decode()
        finally:
            connection.close()
        if "event-stream" in response.headers["content-type"]:
            lines = [line[6:] for line in text.split("\n") if line.startswith("data: ")]
            return response.status, [json.loads(line) for line in lines if line != "[DONE]"]
        return response.status, json.loads(text)


@contextmanager
def running(session, **changes):
    with (
        bind("127.0.0.1", 0) as bound,
        serving(bound, session, settings(**changes)) as worker,
    ):
        thread = threading.Thread(target=worker.run)
        thread.start()
        try:
            yield Server(bound.getsockname()[1], session, worker)
        finally:
            worker.stop()
            thread.join()
