"""A client's side of a conversation with the server, in each API's shape and without a socket."""

import json

from scripted import CHAT, MESSAGES, RESPONSES, demo_tokenizer, ids_of, settings

from dsv4_mlx.serve import conversations
from dsv4_mlx.serve.answers import answers
from dsv4_mlx.serve.own_replies import OwnReplies
from dsv4_mlx.serve.work import Output
from dsv4_mlx.text.releases import EOS

APIS = {
    CHAT: conversations.CHAT,
    RESPONSES: conversations.RESPONSES,
    MESSAGES: conversations.MESSAGES,
}


def user(content):
    return {"role": "user", "content": content}


def events_in(text):
    return [json.loads(line[6:]) for line in text.split("\n") if line.startswith("data: {")]


class Dialogue:
    """`tools` are function schemas, and `fields` go into every request."""

    def __init__(self, path, release, tools=(), context=4096, **fields):
        self.path, self.history = path, [user("Go on.")]
        self.settings, self.own_replies = settings(release=release, context=context), OwnReplies()
        self.fields = {"tools": [*map(self.tool, tools)], **fields}
        if path == MESSAGES:
            self.fields.setdefault("thinking", {"type": "adaptive"})
        self.cached = []
        """The latest prompt and its reply, which a real session's cache would hold."""

    def tool(self, schema):
        if self.path == MESSAGES:
            return {"input_schema" if k == "parameters" else k: v for k, v in schema.items()}
        return {"type": "function", **({"function": schema} if self.path == CHAT else schema)}

    def call(self, call_id, name, **arguments):
        if self.path == MESSAGES:
            use = {"type": "tool_use", "id": call_id, "name": name, "input": arguments}
            return {"role": "assistant", "content": [use]}
        called = {"name": name, "arguments": json.dumps(arguments)}
        if self.path == RESPONSES:
            return {"type": "function_call", "call_id": call_id, **called}
        made = {"id": call_id, "type": "function", "function": called}
        return {"role": "assistant", "content": None, "tool_calls": [made]}

    def result(self, call_id, content):
        if self.path == MESSAGES:
            return user([{"type": "tool_result", "tool_use_id": call_id, "content": content}])
        if self.path == RESPONSES:
            return {"type": "function_call_output", "call_id": call_id, "output": content}
        return {"role": "tool", "tool_call_id": call_id, "content": content}

    def answer(self, *more, **fields):
        """The server's side of a request that has `more` after the history."""
        key = "input" if self.path == RESPONSES else "messages"
        body = json.loads(json.dumps({key: [*self.history, *more], **self.fields, **fields}))
        return answers(APIS[self.path], self.own_replies, body, demo_tokenizer(), self.settings)[0]

    def prompt(self, *more, **fields):
        return demo_tokenizer().decode(self.answer(*more, **fields).work.prompt)

    def hits_the_cache(self, *more):
        return self.answer(*more).work.prompt[: len(self.cached)] == self.cached

    def sent(self, reply, answer):
        """What `answer` sends when the model writes `reply`, which is text or ids."""
        work, text = answer.work, ""
        whole = (ids_of(reply) if isinstance(reply, str) else reply) + ids_of(EOS)
        self.cached = list(work.prompt)
        for count, token in enumerate(whole[: work.max_tokens], 1):
            if not answer.finished:
                self.cached.append(token)
                reason = {work.max_tokens: "length", len(whole): "stop"}.get(count)
                text += answer.push(Output("", [token], work.size, 0, reason))
        return text

    def hear(self, reply, **fields):
        """The reply's body. Its turn joins the history, just as it came."""
        body = json.loads(self.sent(reply, self.answer(**fields)))
        if self.path == MESSAGES:
            self.history.append({"role": "assistant", "content": body["content"]})
        else:
            self.history += body["output"] if "output" in body else [body["choices"][0]["message"]]
        return body

    def calls(self):
        """Those in the history, each as its id and the object that holds its arguments."""
        if self.path == RESPONSES:
            return [(item["call_id"], item) for item in self.history if "arguments" in item]
        replies = [message for message in self.history if message["role"] == "assistant"]
        if self.path == MESSAGES:
            return [(b["id"], b) for m in replies for b in m["content"] if b["type"] == "tool_use"]
        return [(c["id"], c["function"]) for m in replies for c in m.get("tool_calls", ())]

    def results(self):
        return [self.result(call_id, "ok") for call_id, _ in self.calls()]
