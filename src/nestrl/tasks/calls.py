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
        options = _options(own, root)
        if isinstance(value, list):
            items = next((option["items"] for option in options if "items" in option), None)
            return [ordered(item, items) for item in value]
        if not isinstance(value, dict):
            return value
        each = [o["properties"] for o in options if isinstance(o.get("properties"), dict)]
        known: Json = max(each, key=lambda fields: len(fields.keys() & value), default={})
        names = dict.fromkeys([*(name for name in known if name in value), *value])
        return {name: ordered(value[name], known.get(name)) for name in names}

    return ordered(value, root)


def takes_null(schema: Json, name: str) -> bool:
    """Whether null is a value of this argument, and not a way to leave it out."""
    options = _options(schema.get("properties", {}).get(name), schema)
    return name in schema.get("required", ()) or any("null" in str(o.get("type")) for o in options)


def _options(schema: Any, root: Json) -> list[Json]:
    """A schema and those that stand behind its references and alternatives."""
    found: list[Json] = []
    waiting = [schema]
    while waiting:
        if isinstance(own := waiting.pop(0), dict) and not any(own is seen for seen in found):
            found.append(own)
            *_, folder, name = f"/{own.get('$ref')}".split("/")
            waiting += [root[folder].get(name)] if isinstance(root.get(folder), dict) else []
            lists = (own.get(key) for key in ("anyOf", "oneOf", "allOf"))
            waiting += [option for some in lists if isinstance(some, list) for option in some]
    return found


def call_text(call: Json) -> str:
    return f"{CALL_START}{as_json(call)}{CALL_END}"


def reply_text(message: Json) -> str:
    """An assistant's turn as the chat template shows it."""
    calls = (call_text(call["function"]) for call in message.get("tool_calls") or ())
    return "\n".join(filter(None, [message["content"], *calls]))


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
