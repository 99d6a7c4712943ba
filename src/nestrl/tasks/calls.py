"""Function calls and JSON answers, as the text that a tuned student writes."""

import json
from typing import Any

from nestrl.tasks.scorers import CALL_END, CALL_START
from nestrl.types.records import Json

_NOT_SCHEMAS = ("const", "enum", "default", "examples")


def required_first(schema: Any) -> Any:
    """A JSON schema with its properties in the order that llama.cpp's grammars enforce."""
    if isinstance(schema, list):
        return list(map(required_first, schema))
    if not isinstance(schema, dict):
        return schema
    own = {k: v if k in _NOT_SCHEMAS else required_first(v) for k, v in schema.items()}
    if isinstance(properties := own.get("properties"), dict):
        required = own["required"] if isinstance(own.get("required"), list) else []
        own["properties"] = dict(sorted(properties.items(), key=lambda p: p[0] not in required))
    return own


def in_order(value: Any, schema: Json) -> Any:
    """A JSON value with its fields in that order. Those that the schema lacks come last."""
    root = required_first(schema)

    def ordered(value: Any, own: Any) -> Any:
        if isinstance(value, list):
            return [ordered(item, _part(own, "items", root)) for item in value]
        if not isinstance(value, dict):
            return value
        known = _part(own, "properties", root)
        names = dict.fromkeys([*(name for name in known if name in value), *value])
        return {name: ordered(value[name], known.get(name)) for name in names}

    return ordered(value, root)


def _part(schema: Any, key: str, root: Json) -> Json:
    """A schema's `items` or `properties`, also behind the references and options of Pydantic's."""
    options = schema.get("anyOf", [schema]) if isinstance(schema, dict) else []
    for option in options if isinstance(options, list) else ():
        if isinstance(option, dict) and isinstance(definitions := root.get("$defs", {}), dict):
            option = definitions.get(str(option.get("$ref")).removeprefix("#/$defs/"), option)
        if isinstance(option, dict) and isinstance(found := option.get(key), dict):
            return found
    return {}


def call_text(call: Json) -> str:
    return f"{CALL_START}{as_json(call)}{CALL_END}"


def reply_text(message: Json) -> str:
    """An assistant's turn as the chat template shows it."""
    calls = (call_text(call["function"]) for call in message.get("tool_calls") or ())
    return "\n".join(filter(None, [message["content"], *calls]))


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
