"""The JSON formats and strict tools of a request, as one grammar for its answer."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..engine import call_grammar
from ..engine.grammar import Grammar, Schema
from ..text.releases import Release
from .readers.node import Node
from .readers.tools import Toolbox
from .refusal import Refusal
from .settings import MAX_STRICT_BYTES

_ANY_OBJECT = {"type": "object"}


class Format(NamedTuple):
    shown: Any
    """The schema as the prompt shows it. Clients leave it to the server to tell the model."""
    schema: Schema


def read_format(body: Node) -> Format | None:
    """In any API's shape. `fields` has refused the other APIs' names for it."""
    nodes = [body.child("response_format"), body.child("output_format")]
    nodes += [body.child(name).child("format") for name in ("text", "output_config")]
    node = next((node for node in nodes if node.value), Node({"type": "text"}))
    if (kind := node.one_of("type", "text", "json_object", "json_schema")) == "text":
        return None
    holder = node.child("json_schema") if "json_schema" in node.value else node
    # llama.cpp's clients send a schema along with json_object.
    needed = kind == "json_schema"
    schema = holder.need("schema", dict) if needed else holder.get("schema", dict, _ANY_OBJECT)
    description = holder.get("description")
    shown = {"description": description} | schema if description else schema
    return Format(shown, Schema(schema, f"{holder.where}.schema"))


def grammar_for(
    tokenizer: Any,
    release: Release,
    tools: Toolbox,
    answer: Format | None,
    *,
    thinking: bool,
    single: bool,
) -> Grammar | None:
    """None if the reply is free, or if a forced call can simply be begun in the prompt."""
    schema = answer.schema if answer and not tools.forced else None
    if not (schema or (tools.forced and thinking) or any(tool.strict for tool in tools.offered)):
        return None
    if schema and not tools.offered:
        return Grammar(tokenizer, f"start: {schema.whole()}", schema.where)
    callable_tools, size = [], 0
    for tool in tools.offered:
        strict = Schema(tool.parameters, f"tools.{tool.name}.parameters") if tool.strict else None
        if (size := size + (strict.size if strict else 0)) > MAX_STRICT_BYTES:
            raise Refusal(
                f"The strict tools' schemas pass {MAX_STRICT_BYTES:,} bytes at {tool.name:.80}. "
                "Turn strict off for some."
            )
        callable_tools.append(call_grammar.Tool(tool.name, strict))
    return call_grammar.answer_grammar(
        tokenizer, release, callable_tools, forced=tools.forced, single=single, answer=schema
    )
