"""The grammar of an answer that may call tools, whose DSML must then fit their schemas."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ..errors import Error
from ..text.releases import DSML, Release
from .grammar import Grammar, Schema, keywords_of

_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}
_TYPES = ["string", "number", "boolean", "null", "array", "object"]
_ANY_NAME = r'/[^"<>\n]{1,100}/'


class Tool(NamedTuple):
    name: str
    schema: Schema | None
    """Of a strict tool's parameters. Any other tool may be given any."""


def answer_grammar(
    tokenizer: Any,
    release: Release,
    tools: Sequence[Tool],
    *,
    forced: bool,
    single: bool,
    answer: Schema | None,
) -> Grammar:
    """Calls of `tools`, or else an answer.

    Args:
        forced: Whether there must be a call.
        single: Whether there may be only one.
        answer: The schema of an answer without calls; None for free text, which calls may follow.
    """
    writer = _Writer(tokenizer.backend_tokenizer.token_to_id(DSML), release)
    call = writer.rule(" | ".join(writer.invoke(tool) for tool in tools))
    # What comes before the first DSML token is one lexeme, the tag's "<" included.
    before = r"/\n{0,2}</" if forced or answer else "/(?s:.*)</"
    opener, closer = writer.tag(release.calls, ">\n"), writer.tag(release.calls, ">")
    calls = f'{before} {opener} {call}{"" if single else "+"} "</" {closer}'
    start = calls if forced else f"{calls} | {answer.whole() if answer else '/(?s:.*)/'}"
    return Grammar(tokenizer, "\n".join([f"start: {start}", *writer.rules]), "tools")


class _Writer:
    """Each method gives a Lark expression. The named rules that they use collect in `rules`."""

    def __init__(self, dsml: int, release: Release) -> None:
        self._dsml, self._release = f"<[{dsml}]>", release
        self.rules: list[str] = []

    def rule(self, expression: str) -> str:
        self.rules.append(f"r{len(self.rules)}: {expression}")
        return f"r{len(self.rules) - 1}"

    def tag(self, name: str, rest: str) -> str:
        """A tag from its DSML token on."""
        return f"{self._dsml} {_literal(name.removeprefix(DSML) + rest)}"

    def invoke(self, tool: Tool) -> str:
        name = self._release.invoke
        opener, closer = self.tag(name, f' name="{tool.name}">\n'), self.tag(name, ">\n")
        parameters = self._strict(tool.schema) if tool.schema else self._any_parameters(None, {})
        # DeepSeek's format leaves an empty line in a call without arguments.
        return self.rule(f'"<" {opener} {parameters} "\\n"? "</" {closer}')

    def _strict(self, schema: Schema) -> str:
        """The parameters in the schema's order, as llguidance orders an object's members."""
        root = schema.resolved()
        if unknown := keywords_of(root) - _OBJECT_KEYWORDS if isinstance(root, dict) else {"$ref"}:
            raise Error(
                f"{schema.where}.{min(unknown)} cannot be enforced on a call's parameters, which "
                "are written one by one. Move it into a parameter, or turn strict off."
            )
        if root.get("type", "object") not in ("object", ["object"]):
            raise Error(f"{schema.where}.type must be object, since a call has named parameters.")
        required, others = root.get("required") or [], root.get("additionalProperties", True)
        properties = dict(root.get("properties") or {})
        properties |= {name: others for name in required if name not in properties}
        if not properties and "additionalProperties" in root and schema.allows_any_value(others):
            return self._any_parameters(schema, others)
        parameters = []
        for name, part in properties.items():
            if not name or len(name) > 100 or set(name) & set('"<>\n'):
                raise Error(
                    f"{schema.where}.properties has the name {name!r:.60}, which cannot be written "
                    "in a tag. Rename it, without quotes, angle brackets or line breaks."
                )
            if name in required or schema.allows_any_value(part):
                rule = self._parameter(_literal(name), schema, part)
                parameters.append(rule if name in required else f"{rule}?")
        return " ".join(parameters)

    def _any_parameters(self, schema: Schema | None, part: Any) -> str:
        return f"{self._parameter(_ANY_NAME, schema or Schema({}, 'tools'), part)}*"

    def _parameter(self, name: str, schema: Schema, part: Any) -> str:
        tag = self._release.parameter
        opener, closer = self.tag(tag, ' name="'), self.tag(tag, ">\n")
        values = self.rule(" | ".join(self._values(schema, part)))
        between = _literal('" string="')
        return self.rule(f'"<" {opener} {name} {between} {values} {closer}')

    def _values(self, schema: Schema, part: Any, depth: int = 0) -> Iterator[str]:
        """The ways to write a value, from the `string=` flag to the "</" of the closing tag.

        A string is written raw, as the model was trained to. One with a pattern or a format goes as
        JSON like all other types, since llguidance enforces those only there.
        """
        part = schema.resolved({} if part is True else part)
        keywords = keywords_of(part) if isinstance(part, dict) else {"false"}
        if keywords == {"anyOf"} and depth < 4:
            for branch in filter(schema.allows_any_value, part["anyOf"]):
                yield from self._values(schema, branch, depth + 1)
            return
        kinds = part.get("type", _TYPES) if isinstance(part, dict) else []
        kinds = [kinds] if isinstance(kinds, str) else kinds
        if "string" in kinds and (raw := _raw_string(part, keywords - {"type"})):
            flag = _literal('true">')
            yield f"{flag} {raw}"
            part = part | {"type": [kind for kind in kinds if kind != "string"]}
            if not (part["type"] and schema.allows_any_value(part)):
                return
        flag = _literal('false">')
        yield f'{flag} {self.rule(schema.lark(part))} "</"'


def _raw_string(part: dict[str, Any], keywords: set[str]) -> str | None:
    """The strings that `part` allows, each with "</" after it; None if they must go as JSON."""
    if keywords <= {"minLength", "maxLength"}:
        least, most = int(part.get("minLength", 0)), part.get("maxLength")
        if most is None or least <= most:
            return rf"/(?s:.{{{least},{'' if most is None else int(most)}}})<\//"
    elif keywords in ({"enum"}, {"const"}):
        values = part["enum"] if "enum" in part else [part["const"]]
        if strings := [_literal(value + "</") for value in values if isinstance(value, str)]:
            return f"({' | '.join(strings)})"
    return None


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
