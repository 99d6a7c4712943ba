"""Chats in OpenAI's form, read whole: every turn, with its calls and the functions on offer."""

import json
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any

from nestrl.tasks.calls import in_order, reply_text, takes_null
from nestrl.tasks.scorers import CALL_START, as_calls
from nestrl.tuning.data.chats import Turn, is_unwanted, role_of, system_of, text_of, turns_of
from nestrl.tuning.data.names import cleaned, folded
from nestrl.tuning.data.table import cell_text
from nestrl.types.errors import UserError
from nestrl.types.records import Chat, Json
from nestrl.types.strict import storable

MAX_FUNCTIONS = 128
"""The most that one chat may offer, as in OpenAI's API."""
_ROLES = {"function": "tool", "observation": "tool", "ipython": "tool"}
_SCHEMA_FIELDS = ("parameters", "input_schema", "inputSchema")
_ARGUMENT_FIELDS = ("arguments", "args", "parameters", "input")


def has_calls(records: Iterable[Any]) -> bool:
    """Whether any record's chat calls a function, in the way of OpenAI's API."""
    return any(_calls_in(turn) for record in records for turn in turns_of(record or {}))


def functions_called(records: Iterable[Any]) -> list[Json]:
    """Every function that the records call, by its name alone, for a log that lists none."""
    turns = (turn for record in records for turn in turns_of(record or {}))
    calls = (call for turn in turns for call in _calls_in(turn) if isinstance(call, dict))
    names = {str(_unwrapped(call).get("name")) for call in calls}
    return [{"name": name} for name in sorted(names)]


def read_chat(record: Mapping[str, Any], unlisted: Sequence[Json] = ()) -> Chat:
    """A record's whole chat. One with no `tools` field is offered the `unlisted` functions."""
    given = next((record[k] for k in ("tools", "functions") if record.get(k) is not None), None)
    functions = list(unlisted) if given is None else read_functions(given)
    turns = turns_of(record)
    if isinstance(record.get("prompt"), str) and "user" not in map(role_of, turns):
        turns = [{"role": "user", "content": record["prompt"]}, *turns]
    if system := system_of(record):
        turns = [{"role": "system", "content": system}, *turns]
    turns = _with_results_in_order(turns)
    messages = [_message(turn, functions, f"messages.{at}") for at, turn in enumerate(turns)]
    schema = read_response_format(record.get("response_format"))
    return Chat(messages=messages, functions=[*functions], answer_schema=schema)


def read_response_format(given: Any) -> Json | None:
    """The JSON schema that a request asks its reply to keep to, if any."""
    match given:
        case None | {"type": "text"}:
            return None
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
        case {"type": "json_object"}:
            return {"type": "object"}
    raise UserError("response_format: give the type json_object, or json_schema with a schema")


def read_functions(given: Any) -> list[Json]:
    """The `tools` of a request, which data sets also store as JSON text, or with no wrapper."""
    given = _parsed(given, "tools") if isinstance(given, str) else given
    if not isinstance(given, list) or len(given) > MAX_FUNCTIONS:
        raise UserError(f"tools: give a list of up to {MAX_FUNCTIONS} functions")
    functions: dict[str, Json] = {}
    for at, tool in enumerate(given):
        own = _without_nulls(_unwrapped(tool)) if isinstance(tool, dict) else {}
        if not (isinstance(name := own.get("name"), str) and name) or name in functions:
            raise UserError(
                f"tools.{at}: give a function with a name of its own, or remove this tool"
            )
        schema = next((own[key] for key in _SCHEMA_FIELDS if key in own), None)
        schema = _parsed(schema, f"tools.{at}.parameters") if isinstance(schema, str) else schema
        if not _is_schema(schema or {}):
            raise UserError(f"tools.{at}.parameters: give the JSON schema of an object")
        functions[name] = {"name": name, "description": str(own.get("description", ""))}
        functions[name] |= {"parameters": schema} if schema else {}
    return list(functions.values())


def split_answer(chat: Chat) -> tuple[Chat, str]:
    """The chat up to its last assistant turn that is to be learnt, and that turn as text."""
    for at, message in reversed(list(enumerate(chat.messages))):
        if message["role"] == "assistant" and message.get("weight") != 0:
            before = chat.model_copy(update={"messages": chat.messages[:at]})
            return before, reply_text(message)
    return chat, ""


def transcript(messages: Sequence[Json]) -> str:
    """The turns as one text for a person to read. A lone message stands as it is."""
    turns = [(one["role"], reply_text(one)) for one in messages]
    return turns[0][1] if len(turns) == 1 else "\n".join(f"{who}: {said}" for who, said in turns)


def turn_keys(chat: Chat) -> tuple[str, ...]:
    """The folded text before each assistant turn, the awaited one last."""
    ends = [at for at, one in enumerate(chat.messages) if at and one["role"] == "assistant"]
    return tuple(folded(transcript(chat.messages[:end])) for end in (*ends, len(chat.messages)))


def _with_results_in_order(turns: Sequence[Turn]) -> list[Turn]:
    """The student sees no ids, so results that were logged as they came follow their calls."""
    ordered: list[Turn] = []
    for are_results, run in groupby(turns, lambda turn: role_of(turn) == "tool"):
        calls = _calls_in(ordered[-1]) if ordered and are_results else []
        ranks = {str(c.get("id")): n for n, c in enumerate(calls) if isinstance(c, dict)}
        ordered += sorted(run, key=lambda turn: ranks.get(str(turn.get("tool_call_id")), 0))
    return ordered


def _message(turn: Turn, functions: Sequence[Json], where: str) -> Json:
    role = _ROLES.get(role_of(turn), role_of(turn))
    if role not in ("system", "user", "assistant", "tool"):
        raise UserError(
            f"{where}.role: {role!r:.40} is unknown; use system, user, assistant or tool"
        )
    text = text_of(turn).partition(CALL_START)[0] if _written_calls(turn) else text_of(turn)
    message: Json = {"role": role, "content": cleaned(text)}
    if calls := [_call(call, functions, f"{where}.tool_calls") for call in _calls_in(turn)]:
        message["tool_calls"] = calls
    return message | ({"weight": 0} if is_unwanted(turn) else {})


def _calls_in(turn: Turn) -> list[Any]:
    calls = turn.get("tool_calls") or turn.get("function_call") or _written_calls(turn)
    return calls if isinstance(calls, list) else [calls]


def _written_calls(turn: Turn) -> list[Json]:
    """The calls of a turn that has them in its text, as Hermes and Qwen write them."""
    if turn.get("tool_calls") or turn.get("function_call") or role_of(turn) != "assistant":
        return []
    calls = as_calls(text := text_of(turn))
    return calls if len(calls) == text.count(CALL_START) else []


def _call(given: Any, functions: Sequence[Json], where: str) -> Json:
    call = _unwrapped(given) if isinstance(given, dict) else {}
    if not isinstance(name := call.get("name"), str):
        raise UserError(f"{where}: give a list of calls, each with a function's name and arguments")
    arguments: Any = next(filter(None, map(call.get, _ARGUMENT_FIELDS)), {})
    if not (is_text := isinstance(arguments, str)):
        arguments = cell_text(json.dumps(arguments, ensure_ascii=False, default=str))
    for _ in range(2):  # Some logs encode them twice.
        if isinstance(arguments, str):
            arguments = _parsed(arguments, f"{where}: {name:.40}: arguments")
    if not isinstance(arguments, dict):
        raise UserError(f"{where}: {name:.40}: arguments: give a JSON object")
    schema = next((one.get("parameters") for one in functions if one["name"] == name), None) or {}
    # Parquet gives every call the arguments of all the others, as nulls.
    kept = {
        key: value
        for key, value in arguments.items()
        if value is not None or (takes_null(schema, key) if schema else is_text)
    }
    return {"type": "function", "function": {"name": name, "arguments": in_order(kept, schema)}}


def _unwrapped(given: Json) -> Json:
    return given["function"] if isinstance(given.get("function"), dict) else given


def _is_schema(schema: Any) -> bool:
    is_object = isinstance(schema, dict) and isinstance(schema.get("properties", {}), dict)
    return is_object and isinstance(schema.get("required", []), list)


def _without_nulls(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    return {key: _without_nulls(item) for key, item in value.items() if item is not None}


def _parsed(text: str, where: str) -> Any:
    try:
        return storable(json.loads(text, strict=False))
    except (ValueError, RecursionError) as error:
        raise UserError(f"{where}: not valid JSON ({error!s:.80}); mend it") from None
