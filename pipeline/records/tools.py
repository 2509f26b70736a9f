"""The parts of a tool's definition, and of a call to one."""

from __future__ import annotations

from typing import cast

from pipeline.records.messages import ToolCall
from pipeline.records.values import Columns, Value

_NO_PARAMETERS: Columns = {"type": "object", "properties": {}}


def function_of(each: Columns | ToolCall) -> Columns:
    """Of a tool or a call, which datasets give with or without a `function` around it."""
    function = each.get("function")
    return cast(Columns, function if isinstance(function, dict) else each)


def name_of(tool: Columns) -> str:
    return str(function_of(tool).get("name"))


def parameters_of(tool: Columns) -> Value:
    """The JSON Schema of its arguments."""
    return _without_nullable(function_of(tool).get("parameters") or _NO_PARAMETERS)


def _without_nullable(schema: Value) -> Value:
    """`nullable: true` is how OpenAPI and transformers allow null, and JSON Schema ignores it."""
    if isinstance(schema, list):
        return [_without_nullable(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    plain = {key: _without_nullable(value) for key, value in schema.items()}
    if plain.get("nullable") is not True:
        return plain
    del plain["nullable"]
    return {"anyOf": [plain, {"type": "null"}]}
