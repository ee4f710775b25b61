"""For `dsv4 agent`: a real `Session` on a one-layer model, whose replies are scripted.

As a program it is `dsv4 agent` with that session: `scripted_agent.py REPLIES LOG [FLAG ...]`.
REPLIES is a JSON list. LOG gets the first position and the length of each pass of the model.
"""

import functools
import json
import sys
from itertools import chain, repeat
from pathlib import Path

import mlx.core as mx
from replies import block, invoke, parameter, spelled
from scripted import demo_tokenizer, ids_of
from small_model import small_model

from dsv4_mlx.cli import agent, main
from dsv4_mlx.engine.session import Session
from dsv4_mlx.runner.runner import Runner
from dsv4_mlx.text.releases import PREVIEW


def call(name, release=PREVIEW, **arguments):
    return spelled(block(invoke(name, *map(parameter, arguments, arguments.values()))), release)


@functools.cache
def tiny_model():
    size = demo_tokenizer().backend_tokenizer.get_vocab_size()
    return small_model(vocab_size=size, num_hidden_layers=1, compress_ratios=[128])


class LoggingRunner(Runner):
    def __init__(self, log):
        super().__init__()
        self._log = log

    def _chunk(self, model, backend, tokens, cache, *args):
        self._log(cache[0].offset, tokens.shape[1])
        return super()._chunk(model, backend, tokens, cache, *args)


class ScriptedModelSession(Session):
    """A reply is text, or an iterable of ids. The model reads it afterwards, in one pass."""

    def __init__(self, replies, log):
        super().__init__(tiny_model(), demo_tokenizer(), draft=False)
        self.model.runner, self.replies, self.prompts = LoggingRunner(log), list(replies), []

    def _decode(self, generation):
        if generation.finished:
            return iter(())
        self.prompts.append(list(generation.tokens))
        reply = self.replies.pop(0)
        tokens = ids_of(reply) if isinstance(reply, str) else reply
        return self._say(generation, chain(tokens, repeat(self.tokenizer.eos_token_id)))

    def _say(self, generation, tokens):
        while not generation.finished:
            yield generation.add([next(tokens)], [])


class DecodingSession(ScriptedModelSession):
    """Runs the real decode loop, one pass for each token."""

    def _say(self, generation, tokens):
        generation.picker.custom = lambda _: mx.array([next(tokens)])
        return Session._decode(self, generation)


def read_twice(passes):
    """The number of positions that more than one of the `(first, length)` passes read."""
    read = [at for first, length in passes for at in range(first, first + length)]
    return len(read) - len(set(read))


if __name__ == "__main__":
    script, log, *flags = sys.argv[1:]
    with open(log, "a", buffering=1) as file:
        replies = json.loads(Path(script).read_text())
        agent.session_from = lambda _: DecodingSession(replies, functools.partial(print, file=file))
        sys.exit(main(["agent", *flags]))
