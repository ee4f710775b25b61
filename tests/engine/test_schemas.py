"""Replies fit their schemas, even from a model that knows no JSON."""

import json
import random

import jsonschema
import mlx.core as mx
import pytest
from random_schemas import random_schema, wander
from scripted import demo_tokenizer, ids_of
from small_model import one_layer_model

import dsv4_mlx
from dsv4_mlx.engine.call_grammar import Tool, answer_grammar
from dsv4_mlx.engine.constraint import Constraint
from dsv4_mlx.engine.grammar import MAX_SCHEMA_BYTES, Grammar, Schema
from dsv4_mlx.text import releases
from dsv4_mlx.text.decoding import Decoder
from dsv4_mlx.text.replies import ReplyParser, ToolCall

POINT = {
    "type": "object",
    "properties": {"x": {"type": "integer", "minimum": 0, "maximum": 9}},
    "required": ["x"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def toy():
    return one_layer_model(mtp=True, vocab_size=len(demo_tokenizer())), demo_tokenizer()


def test_a_model_that_knows_no_json_fits_a_schema_with_and_without_drafts(toy):
    replies = []
    for draft in (False, True):
        session = dsv4_mlx.Session(*toy, draft=draft)
        replies.append(session.generate("She said:", schema=POINT, temp=0.8, seed=1))
        jsonschema.validate(json.loads(replies[-1]), POINT)
    assert replies[0] == replies[1] and session.stats.drafted


def test_any_path_through_a_random_schema_is_valid():
    tokenizer = demo_tokenizer()
    for seed in range(40):
        schema = random_schema(chance := random.Random(seed), 3)
        text = tokenizer.decode(wander(Grammar.of_schema(tokenizer, schema), tokenizer, chance))
        jsonschema.validate(json.loads(text), schema)


@pytest.mark.parametrize("release", [releases.PREVIEW, releases.V41], ids=["v4", "v41"])
def test_any_path_through_strict_tools_parses_as_valid_calls(release):
    tokenizer = demo_tokenizer()
    for seed in range(15):
        chance = random.Random(seed)
        schemas = {name: random_schema(chance, 2) for name in ("first", "second")}
        tools = [Tool(name, Schema(schema, name)) for name, schema in schemas.items()]
        grammar = answer_grammar(tokenizer, release, tools, forced=True, single=False, answer=None)
        declared = [{"name": name, "parameters": each} for name, each in schemas.items()]
        parser = ReplyParser(declared, thinking=False)
        parts = parser.feed(Decoder(tokenizer).decode(wander(grammar, tokenizer, chance)))
        calls = [part for part in parts + parser.finish(False) if isinstance(part, ToolCall)]
        assert calls
        for call in calls:
            assert call.error is None
            jsonschema.validate(call.arguments, schemas[call.name])


def allowed(constraint):
    logits = constraint.apply(mx.zeros((1, len(demo_tokenizer()))))
    return {token for token, logit in enumerate(logits[0].tolist()) if logit == 0}


def test_reasoning_is_free_but_can_only_end_in_the_answer():
    tokenizer = demo_tokenizer()
    constraint = Constraint(tokenizer, Grammar.of_schema(tokenizer, POINT), reasoning=True)
    for token in ids_of("Well, {]"):
        barred = set(range(len(tokenizer))) - allowed(constraint)
        assert barred == {tokenizer.eos_token_id, *ids_of(releases.DSML)}
        constraint.accept(token)
    constraint.accept(*ids_of(releases.END_THINK))
    assert {tokenizer.decode([token])[0] for token in allowed(constraint)} == {"{"}


def test_a_session_s_reply_that_starts_in_reasoning_is_constrained_after_it(toy):
    (end,), question = ids_of(releases.END_THINK), [{"role": "user", "content": "Where?"}]
    steps = iter(range(1000))

    def think_briefly(_, logits):
        return logits + 1000 * (next(steps) == 4) * (mx.arange(logits.shape[1]) == end)

    reply = dsv4_mlx.Session(*toy).generate(
        question, schema=POINT, enable_thinking=True, logits_processors=[think_briefly]
    )
    reasoning, answer = reply.split(releases.END_THINK)
    assert reasoning and "{" not in reasoning
    jsonschema.validate(json.loads(answer), POINT)


def test_references_and_text_that_spells_a_control_token():
    tokenizer, mark = demo_tokenizer(), releases.EOS
    schema = {
        "$defs": {"mark": {"const": mark}},
        "type": "array",
        "prefixItems": [{"$ref": "#/$defs/mark"}, {"anyOf": [{"$ref": "#"}, {"type": "null"}]}],
        "minItems": 2,
        "items": False,
    }
    tokens = wander(Grammar.of_schema(tokenizer, schema), tokenizer, random.Random(0))
    assert tokenizer.eos_token_id not in tokens
    jsonschema.validate(json.loads(tokenizer.decode(tokens)), schema)


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ("{}", "schema must be a JSON schema"),
        ({"const": float("nan")}, "schema must be a JSON schema"),
        ({"enum": ["x" * MAX_SCHEMA_BYTES]}, "the most is 100,000"),
        ({"properties": {"a": {"uniqueItems": True}}}, r"schema\.properties\.a .*uniqueItems"),
        ({"items": {"anyOf": [{}, {"not": {}}]}}, r"schema\.items\.anyOf\[1\] .*not"),
        ({"properties": {"a": {"pattern": "(?=a)"}}}, r"schema\.properties\.a cannot"),
        ({"items": {"$ref": "other.json"}}, r"schema\.items\.\$ref"),
        ({"items": {"$ref": "#/$defs/gone"}}, r"schema\.items cannot.*gone"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "schema cannot be enforced"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_by_its_part(schema, cause):
    with pytest.raises(dsv4_mlx.Error, match=cause):
        Grammar.of_schema(demo_tokenizer(), schema)
