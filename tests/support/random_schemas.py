"""Random JSON schemas whose values are short, and random paths through a grammar."""

import numpy as np

_LEAVES = [
    {"type": "boolean"},
    {"type": "null"},
    {"type": "integer", "minimum": -5, "maximum": 300},
    {"type": "number", "enum": [0.5, -2, 1e3]},
    {"type": "string", "maxLength": 6},
    {"type": "string", "minLength": 2, "maxLength": 4},
    {"type": ["string", "null"], "maxLength": 3},
    {"type": "string", "pattern": "^[a-c]{2}-[0-9]$"},
    {"type": "string", "format": "date"},
    {"enum": ["red", 'a "b"\n', "北", "7", 7, None]},
    {"const": "true"},
]
_NAMES = ["a", "name", "x y", "größe", "type", "$ref"]


def random_schema(chance, depth):
    """An object, with values nested up to `depth` deep."""
    names = chance.sample(_NAMES, chance.randint(1, 3))
    return {
        "type": "object",
        "properties": {name: _value(chance, depth - 1) for name in names},
        "required": [name for name in names if chance.random() < 0.8],
        "additionalProperties": False,
    }


def _value(chance, depth):
    kind = chance.choice(["leaf", "array", "anyOf", "object"]) if depth else "leaf"
    if kind == "array":
        return {"type": "array", "items": _value(chance, depth - 1), "maxItems": 2}
    if kind == "anyOf":
        return {"anyOf": [_value(chance, depth - 1) for _ in range(2)]}
    return random_schema(chance, depth) if kind == "object" else chance.choice(_LEAVES)


def wander(grammar, tokenizer, chance):
    """Tokens drawn evenly from those that the grammar allows, until it allows the end."""
    matcher, tokens = grammar.matcher(), []
    while True:
        bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        allowed = np.flatnonzero(np.unpackbits(bits, bitorder="little")).tolist()
        if tokenizer.eos_token_id in allowed and (len(allowed) == 1 or chance.random() < 0.7):
            return tokens
        tokens.append(chance.choice([t for t in allowed if t != tokenizer.eos_token_id]))
        assert matcher.consume_token(tokens[-1]) and len(tokens) < 5000, matcher.get_error()
