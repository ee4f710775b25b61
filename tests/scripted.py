"""A stand-in for `Session` that says what it is told to, and a real server around a session."""

import functools
import http.client
import json
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import dsv4_mlx
from dsv4_mlx.runtime.reply import Reply
from dsv4_mlx.runtime.session import Stats
from dsv4_mlx.serve.app import bind, serving
from dsv4_mlx.serve.settings import Settings
from dsv4_mlx.text import releases
from dsv4_mlx.text.tokenizer import from_json

WEATHER = {
    "name": "weather",
    "description": "The forecast",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}, "days": {}}},
}
ARGUMENTS = {"city": 'Zürich "北"\n<b>', "days": [1, 2]}


@functools.cache
def demo_tokenizer():
    """The demo's, with the tokens that only V4.1 and the tasks use."""
    spec = json.loads((Path(dsv4_mlx.__file__).parent / "demo" / "tokenizer.json").read_bytes())
    last = spec["added_tokens"][-1]
    for n, token in enumerate([releases.SYSTEM, releases.TASKS["action"]], 1):
        spec["added_tokens"].append(last | {"id": last["id"] + n, "content": token})
    return from_json(spec, {}, None, "demo")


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

    @property
    def prompt_text(self):
        return self.tokenizer.decode(self.prompt)

    def stream(self, prompt, *, max_tokens, progress, stop=(), **options):
        self.prompt, self.options = prompt, options | {"max_tokens": max_tokens}
        self.stats, self.calls = Stats(len(prompt), self.cached), self.calls + 1
        try:
            for _ in range(4000):
                progress(0, len(prompt))
                if self.prefilled.wait(0.005):
                    break
            tokens = self.script(self.prompt_text)
            if isinstance(tokens, str):
                tokens = self.tokenizer.encode(tokens, add_special_tokens=False)
            reply = Reply(self.tokenizer, stop, max_tokens)
            for token in [*tokens, self.tokenizer.eos_token_id]:
                if self.pause:
                    time.sleep(self.pause)
                self.stats.generated_tokens += 1
                yield (piece := reply.add([token]))
                if piece.finish_reason:
                    break
        finally:
            self.closed += 1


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
