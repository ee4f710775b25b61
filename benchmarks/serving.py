"""The server over HTTP on loopback, with the model and its clients in one process.

The targets, for Flash: 8 clients get 4 times one client's tokens a second in all; running streams
never pause for over 0.6 s while a 32K prompt is read; a short request behind a long reply starts
within 1 s; and a schema costs under 10% of decode speed.
"""

from __future__ import annotations

import argparse
import http.client
import json
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from subject import model_from, parser_for

import dsv4_mlx
from dsv4_mlx.serve.app import bind, serving
from dsv4_mlx.serve.settings import Settings
from dsv4_mlx.text import releases
from dsv4_mlx.text.tokenizer import from_json

STARTED = time.perf_counter()
RECORD = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 40}, "sure": {"type": "boolean"}},
    "required": ["name", "sure"],
    "additionalProperties": False,
}
SCHEMA = {"type": "array", "items": RECORD, "minItems": 64}
"""Too long to end within a reply."""


def say(text: str) -> None:
    print(f"[{time.perf_counter() - STARTED:3.0f} s] {text}", flush=True)


def tokenizer_of_size(size: int) -> Any:
    """The demo's, filled up with pairs of its tokens, since a mask's cost follows the size."""
    spec = json.loads((Path(dsv4_mlx.__file__).parent / "demo" / "tokenizer.json").read_bytes())
    vocabulary, chance = spec["model"]["vocab"], random.Random(0)
    starts = [word for word in vocabulary if word.removeprefix("Ġ").isascii()]
    endings = [word for word in starts if word.isascii()]
    vocabulary |= {token["content"]: token["id"] for token in spec["added_tokens"]}
    while len(vocabulary) < size:
        vocabulary.setdefault(chance.choice(starts) + chance.choice(endings), len(vocabulary))
    return from_json(spec, {}, None, "the benchmark")


class Stream(threading.Thread):
    """One client, which notes when each event of its reply arrives."""

    def __init__(self, port: int, path: str, **body: Any) -> None:
        super().__init__(daemon=True)
        self._port, self._path, self._body = port, path, json.dumps(body | {"stream": True})
        self.sent, self.arrivals, self.hang_up = time.perf_counter(), list[float](), False
        self._last = b""
        self.start()

    def run(self) -> None:
        with closing(http.client.HTTPConnection("127.0.0.1", self._port, timeout=120)) as client:
            client.request("POST", self._path, self._body)
            with client.getresponse() as response:
                while not self.hang_up and (line := response.readline()):
                    if line.startswith((b"data: {", b"{")):
                        self.arrivals.append(time.perf_counter())
                        self._last = line

    def result(self) -> dict[str, Any]:
        self.join()
        last = json.loads(self._last.removeprefix(b"data: ") or "{}")
        if "timings" not in last:
            raise SystemExit(f"A request failed: {last}")
        return last["timings"]


class Clients:
    def __init__(self, port: int, vocabulary: int, args: argparse.Namespace) -> None:
        self._port, self._vocabulary, self._args = port, vocabulary, args
        self._random = np.random.RandomState(0)

    def report(self) -> None:
        one, count = self.total_speed(1), self._args.clients
        say(f"1 client: {one:.1f} tokens/s")
        # Once untimed, as after a server's first minute.
        self.total_speed(count, self._args.tokens // 4)
        many = self.total_speed(count)
        say(f"{count} clients: {many:.1f} tokens/s in all, {many / one:.2f}x (target 4)")
        # In turns, since the host's speed drifts.
        speeds = [[self.chat_speed(schema) for schema in (None, SCHEMA)] for _ in range(2)]
        free, held = np.max(speeds, axis=0)
        cost = f"{1 - held / free:.1%} (target under 10%)"
        say(f"with a schema: {held:.1f} tokens/s against {free:.1f}, a cost of {cost}")
        self.interruptions()

    def complete(self, prompt: int, tokens: int) -> Stream:
        ids = self._random.randint(2, self._vocabulary, prompt).tolist()
        return Stream(self._port, "/v1/completions", prompt=ids, max_tokens=tokens, seed=ids[0])

    def total_speed(self, count: int, tokens: int | None = None) -> float:
        """From the first request to the last token, so reading the short prompts counts too."""
        streams = [self.complete(32 + n, tokens or self._args.tokens) for n in range(count)]
        generated = sum(stream.result()["predicted_n"] for stream in streams)
        return generated / (max(stream.arrivals[-1] for stream in streams) - streams[0].sent)

    def chat_speed(self, schema: Any) -> float:
        body = {"messages": [{"role": "user", "content": "Who?"}], "seed": 0}
        if schema:
            body["response_format"] = {"type": "json_schema", "json_schema": {"schema": schema}}
        stream = Stream(
            self._port, "/v1/chat/completions", max_tokens=self._args.tokens // 3, **body
        )
        return stream.result()["predicted_per_second"]

    def interruptions(self) -> None:
        running = [self.complete(32 + n, 8192) for n in range(2)]
        while any(each.is_alive() and len(each.arrivals) < 8 for each in running):
            time.sleep(0.01)
        (short := self.complete(32, 4)).result()
        say(f"a short request starts in {short.arrivals[0] - short.sent:.2f} s (target 1)")
        rate = (long := self.complete(self._args.prompt, 4)).result()["prompt_per_second"]
        time.sleep(0.5)  # Its leaving is a pause too.
        ended, streams = time.perf_counter(), [each for each in running if each.is_alive()]
        if not streams:
            raise SystemExit("The streams ended before the long prompt was read. Shorten --prompt.")
        times = [[long.sent, *(t for t in s.arrivals if t > long.sent), ended] for s in streams]
        pauses = np.concatenate([np.diff(each) for each in times])
        longest = ", ".join(f"{pause:.2f}" for pause in np.sort(np.diff(times[0]))[:-4:-1])
        say(
            f"while {self._args.prompt} tokens are read at {rate:.0f}/s, the longest pause is "
            f"{pauses.max():.2f} s (target 0.6); one stream's three longest: {longest}"
        )
        for each in running:
            each.hang_up = True
            each.join()


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--tokens", type=int, default=384, help="in each timed reply")
    parser.add_argument("--prompt", type=int, default=32768, help="tokens in the long prompt")
    args = parser.parse_args()
    config = (model := model_from(args)).config
    session = dsv4_mlx.Session(model, tokenizer_of_size(config.vocab_size), draft=False)
    say("the model is ready")
    session._warm_up(args.clients)
    session.generate([2] * 32, max_tokens=args.tokens // 3, temp=1.0, seed=0)
    say(f"warmed up; a Session alone decodes {session.stats.decode_tps:.1f} tokens/s")
    settings = Settings(
        "benchmark",
        releases.PREVIEW,
        config.max_position_embeddings,
        sampling={"temp": 1.0},
        thinking=False,
        max_concurrency=args.clients,
    )
    with (
        bind("127.0.0.1", 0) as bound,
        ThreadPoolExecutor(1) as pool,
        serving(bound, session, settings) as worker,
    ):
        done = pool.submit(Clients(bound.getsockname()[1], config.vocab_size, args).report)
        done.add_done_callback(lambda _: worker.stop())
        worker.run()
        done.result()


if __name__ == "__main__":
    main()
