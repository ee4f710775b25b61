"""Gives a call's arguments the types that its tool's schema asks for."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

Tools = Sequence[Mapping[str, Any]]
NOT_JSON: Any = object()

_TYPE_NAMES: dict[type, set[str]] = {
    str: {"string"},
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}
_PYTHON_WORDS = {"True": True, "False": False, "None": None}
_WRAPPERS = ("arguments", "parameters", "input")
_MAX_DEPTH = 4
"""Of references and unions in a schema, which may refer to itself."""


def from_json(text: str) -> Any:
    """The value, or `NOT_JSON`. NaN and infinities are refused, since no client could read them."""

    def finite(number: str) -> float:
        if not math.isfinite(value := float(number)):
            raise ValueError(number)
        return value

    try:
        return json.loads(text, parse_constant=finite, parse_float=finite, strict=False)
    except (ValueError, RecursionError):
        return NOT_JSON


class Schema:
    """One tool's parameters. Whatever is not valid JSON Schema in them allows any value."""

    def __init__(self, parameters: Any) -> None:
        self._root = _mapping(parameters)
        self.properties = _mapping(self._root.get("properties"))

    def value(self, name: str, text: str, string: str | None) -> Any:
        """A parameter's value, from its text and its `string=` attribute.

        One that should be JSON but is not stays a string, for the tool to refuse.
        """
        types, flag = self._types(self.properties.get(name)), (string or "").strip().lower()
        if flag == "true" and (not types or "string" in types):
            return text
        value = from_json(text)
        if value is NOT_JSON and types and "string" not in types:
            value = _PYTHON_WORDS.get(text.strip(), NOT_JSON)
        if value is NOT_JSON:
            return text
        if isinstance(value, str):
            return value if flag == "false" or "string" not in types else text
        if not types or types & _TYPE_NAMES[type(value)]:
            return value
        return text if flag == "true" or "string" in types else value

    def unwrapped(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Models sometimes put all the arguments in one parameter, as OpenAI's API shows them."""
        for _ in range(_MAX_DEPTH):
            if len(arguments) != 1:
                break
            ((name, inner),) = arguments.items()
            if name not in _WRAPPERS or name in self.properties:
                break
            inner = from_json(inner) if isinstance(inner, str) else inner
            if not isinstance(inner, dict):
                break
            arguments = self.typed(inner)
        return arguments

    def typed(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """Arguments that came as one JSON object, in which a number may have been quoted."""
        return {
            name: self.value(name, value, "true") if isinstance(value, str) else value
            for name, value in arguments.items()
        }

    def is_default(self, name: str, value: Any) -> bool:
        """Whether giving this value means the same as leaving the parameter out."""
        default = _mapping(self.properties.get(name)).get("default", False)
        return value is None or (type(default) is type(value) and default == value)

    def _types(self, schema: Any) -> set[str]:
        """The names of the types that `schema` allows. None at all means any."""
        types: set[str] = set()
        level = [schema]
        for _ in range(_MAX_DEPTH):
            below: dict[int, Any] = {}
            for one in map(_mapping, level):
                named = one.get("type")
                types |= {name for name in _list(named) or [named] if isinstance(name, str)}
                for value in [one["const"]] if "const" in one else _list(one.get("enum")):
                    types |= _TYPE_NAMES.get(type(value), set())
                parts = [
                    part for key in ("anyOf", "oneOf", "allOf") for part in _list(one.get(key))
                ]
                if isinstance(reference := one.get("$ref"), str):
                    target: Any = self._root
                    for key in reference.split("/")[1:]:
                        target = _mapping(target).get(key)
                    parts.append(target)
                below |= {id(part): part for part in parts}
            level = list(below.values())
        return types


def schemas_of(tools: Tools | None) -> dict[str, Schema]:
    """By name, from tools in OpenAI's shape, with or without the `function` around each."""
    functions = [_mapping(_mapping(tool).get("function", tool)) for tool in tools or ()]
    return {str(function.get("name")): Schema(function.get("parameters")) for function in functions}


def _mapping(value: Any) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []
