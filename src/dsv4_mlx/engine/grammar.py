"""JSON schemas and Lark grammars, compiled by llguidance for a tokenizer.

llguidance is imported on first use, so that generating without a schema never loads it.
"""

from __future__ import annotations

import json
import weakref
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from ..errors import Error

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

MAX_SCHEMA_BYTES = 100_000
"""Of one schema, as compact JSON."""

# A model that is free to write white space for ever sometimes does.
_OPTIONS = {"whitespace_pattern": r"[ \t\n]{1,40}", "lenient": False, "coerce_one_of": False}
_ONE = ("items", "additionalProperties")
_LISTED = ("prefixItems", "anyOf", "oneOf", "allOf")
_NAMED = ("properties", "patternProperties", "$defs", "definitions")
"""The keywords that hold one subschema, a list of them, or a map of them."""
_ROOT = "#/$defs/root"

_vocabularies: weakref.WeakKeyDictionary[Any, LLTokenizer] = weakref.WeakKeyDictionary()


class Grammar:
    """It is compiled once, on any thread, and serves any number of replies."""

    def __init__(self, tokenizer: Any, lark: str, what: str) -> None:
        """`what` names it in messages."""
        from llguidance import LLMatcher

        self._start = LLMatcher(vocabulary_of(tokenizer), lark, log_level=0, limits=_limits())
        if self._start.is_error():
            raise Error(
                f"{what} cannot be enforced: {_reason(self._start.get_error())}. Simplify it."
            )

    @classmethod
    def of_schema(cls, tokenizer: Any, schema: Any, where: str = "schema") -> Grammar:
        """For one JSON value."""
        return cls(tokenizer, f"start: {Schema(schema, where).whole()}", where)

    def matcher(self) -> LLMatcher:
        return self._start.deep_copy()


class Schema:
    """A JSON schema that can be enforced in full. `where` names it in messages."""

    def __init__(self, schema: Any, where: str) -> None:
        try:
            text = json.dumps(schema, separators=(",", ":"), ensure_ascii=False, allow_nan=False)
            self.size = size = len(text.encode())
        except (TypeError, ValueError, RecursionError):
            schema = None
        if not isinstance(schema, Mapping):
            raise Error(
                f"{where} must be a JSON schema, as an object of plain JSON values. "
                "For a pydantic model, pass its model_json_schema()."
            )
        if size > MAX_SCHEMA_BYTES:
            raise Error(
                f"{where} has {size:,} bytes, and the most is {MAX_SCHEMA_BYTES:,}. Trim it."
            )
        self.where, self._rooted = where, json.loads(text)
        """A copy whose references still resolve once it has been moved to `_ROOT`."""
        for part, place in _walk(self._rooted, where):
            part.pop("$id", None)
            if isinstance(reference := part.get("$ref"), str):
                if reference.partition("/")[0] != "#":
                    raise Error(
                        f"{place}.$ref is {reference!r:.60}. Only pointers into the schema itself "
                        "are followed: move that part into $defs."
                    )
                part["$ref"] = _ROOT + reference[1:]
        if self._fault(self._rooted):
            place, reason = self._blame(self._rooted, where)
            raise Error(f"{place} cannot be enforced: {reason}. Remove or simplify that part.")

    def whole(self) -> str:
        """A Lark expression for the JSON that fits it."""
        return self.lark(self._rooted)

    def resolved(self, part: Any = None) -> Any:
        """A subschema for `lark`, by default the whole, with plain references followed."""
        part = self._rooted if part is None else part
        for _ in range(8):
            if not isinstance(part, dict) or "$ref" not in part or len(keywords_of(part)) > 1:
                break
            target: Any = self._rooted
            for key in part["$ref"].removeprefix(_ROOT).split("/")[1:]:
                target = target.get(key) if isinstance(target, dict) else None
            if target is None:
                break
            part = target
        return part

    def lark(self, part: Any) -> str:
        """A Lark expression for the JSON that fits a subschema of `resolved`."""
        alone: dict[str, Any] = {"allOf": [part], "x-guidance": _OPTIONS}
        if '"$ref"' in json.dumps(part):
            alone["$defs"] = {"root": self._rooted}
        return f"%json {json.dumps(alone)}"

    def allows_any_value(self, part: Any) -> bool:
        """False for a subschema that nothing fits, such as `false`."""
        return self._fault(part) is None

    def _fault(self, part: Any) -> str | None:
        from llguidance import LLMatcher

        error = LLMatcher.validate_grammar(f"start: {self.lark(part)}", limits=_limits())
        return _reason(error) if error else None

    def _blame(self, part: dict[str, Any], place: str) -> tuple[str, str | None]:
        """The innermost subschema that fails as `part` does. llguidance gives no location."""
        reason = self._fault(part)
        # A reference fails along with its target, so the target is tried first.
        for child, inner in sorted(_children(part, place), key=lambda pair: "$ref" in str(pair[0])):
            if self._fault(child) == reason:
                return self._blame(child, inner)
        return place, reason


def keywords_of(part: Mapping[str, Any]) -> set[str]:
    """Those of its keys that may limit a value, and do not just describe it."""
    notes = {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"}
    notes |= {"$schema", "$comment", "$defs", "definitions", "discriminator"}
    return {key for key in part if key not in notes and not key.startswith("x-")}


def vocabulary_of(tokenizer: Any) -> LLTokenizer:
    """llguidance's view of the tokenizer. The first call takes about a second."""
    from llguidance import LLTokenizer

    if tokenizer not in _vocabularies:
        spec = json.loads(tokenizer.backend_tokenizer.to_str())
        for token in spec["added_tokens"]:
            # Text that spells a control token, in a value or in the schema, must stay text.
            token |= {"special": True, "content": f"<\ufdd0{token['id']}>"}
        ends = sorted(tokenizer.eos_token_ids)
        if not ends:
            raise Error(
                "A schema needs a tokenizer with an end-of-sequence token. Use the model's."
            )
        try:
            _vocabularies[tokenizer] = LLTokenizer(json.dumps(spec), eos_token=ends)
        except ValueError as error:
            raise Error(
                f"A schema cannot be enforced with this tokenizer: {error!s:.200}. Use DeepSeek's."
            ) from None
    return _vocabularies[tokenizer]


def _limits() -> Any:
    from llguidance import LLParserLimits

    return LLParserLimits(verbose_errors=False)


def _children(part: dict[str, Any], place: str) -> Iterator[tuple[dict[str, Any], str]]:
    for key, value in part.items():
        found: list[tuple[Any, str]] = []
        if key in _NAMED and isinstance(value, dict):
            found = [(child, f".{name:.60}") for name, child in value.items()]
        elif key in _ONE + _LISTED and isinstance(value, list):
            found = [(child, f"[{n}]") for n, child in enumerate(value)]
        elif key in _ONE:
            found = [(value, "")]
        yield from ((child, f"{place}.{key}{at}") for child, at in found if isinstance(child, dict))


def _walk(part: dict[str, Any], place: str) -> Iterator[tuple[dict[str, Any], str]]:
    yield part, place
    for child, inner in _children(part, place):
        yield from _walk(child, inner)


def _reason(error: str) -> str:
    """llguidance's message, without the excerpt of the grammar that it appends."""
    lines = [line.strip() for line in error.splitlines() if line.strip()]
    words = " ".join(line for line in lines if not line.partition(" |")[0].isdigit())
    return words.rpartition("JSON schema: ")[2].replace(_ROOT[1:], "")[:200].rstrip(".")
