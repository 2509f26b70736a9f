"""A function as a tool: its definition for the model, and a call with the model's arguments."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Callable
from functools import partial
from typing import cast

import docstring_parser
from pydantic import TypeAdapter, ValidationError, validate_call
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema, to_jsonable_python

from pipeline.records.calls import ToolResult
from pipeline.records.values import Columns


class _ForTemplates(GenerateJsonSchema):
    """Writes schemas as transformers does, since chat templates print only those keywords."""

    def field_title_should_be_set(self, schema: object) -> bool:
        return False

    def nullable_schema(self, schema: core_schema.NullableSchema) -> JsonSchemaValue:
        return self.generate_inner(schema["schema"]) | {"nullable": True}

    def default_schema(self, schema: core_schema.WithDefaultSchema) -> JsonSchemaValue:
        written = super().default_schema(schema)
        if written.get("default") is None:
            written.pop("default", None)
        return written

    def arguments_schema(self, schema: core_schema.ArgumentsSchema) -> JsonSchemaValue:
        return self.kw_arguments_schema(schema["arguments_schema"], schema.get("var_kwargs_schema"))


def definition(function: Callable[..., object], name: str) -> Columns:
    """In OpenAI's shape. Raises whatever pydantic does for a hint that JSON cannot express."""
    schema = TypeAdapter(cast(type, _by_name(function))).json_schema(schema_generator=_ForTemplates)
    definitions = schema.pop("$defs", {})
    try:
        schema = cast(JsonSchemaValue, _inlined(schema, definitions))
    except RecursionError:  # a type that holds itself
        schema["$defs"] = definitions
    if isinstance(function, partial):
        function = function.func
        name = getattr(function, "__name__", name)
    docstring = docstring_parser.parse(inspect.getdoc(function) or "")
    for each in docstring.params:
        if each.description and each.arg_name in schema["properties"]:
            schema["properties"][each.arg_name].setdefault("description", each.description)
    parameters = {key: schema.pop(key) for key in ("type", "properties")} | schema
    description = (docstring.description or "").strip()
    described: Columns = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": described}


def call(function: Callable[..., object], arguments: Columns) -> ToolResult:
    """Each argument is made into the type of its hint. An exception is a result like any other."""
    validated = validate_call(_by_name(function))
    try:
        result = validated(**arguments)
        if inspect.iscoroutine(result):
            result = asyncio.run(result)
    except ValidationError as error:  # its own message is long, and links to pydantic's manual
        faults = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
        return ToolResult(result="; ".join(faults), raised=True)
    except Exception as error:
        return ToolResult(result=str(error) or type(error).__name__, raised=True)
    return ToolResult(result=to_jsonable_python(result, fallback=_as_list), raised=False)


def _by_name(function: Callable[..., object]) -> Callable[..., object]:
    """Any callable as a plain function, with only the parameters that a model is to give."""
    bound = function.keywords if isinstance(function, partial) else {}
    parameters = inspect.signature(function, eval_str=True).parameters.values()
    given = [each for each in parameters if each.name not in bound]
    if any(each.kind is each.POSITIONAL_ONLY for each in given):
        raise TypeError("a model passes arguments by name, and one is positional-only")

    def plain(**arguments: object) -> object:
        return function(**arguments)

    vars(plain)["__signature__"] = inspect.Signature(given)
    plain.__annotations__ = {p.name: p.annotation for p in given if p.annotation is not p.empty}
    return plain


def _as_list(value: object) -> object:
    if hasattr(value, "tolist"):  # NumPy's numbers and arrays
        return value.tolist()
    raise TypeError(
        f"the tool did not return JSON: it holds a value of type {type(value).__name__}"
    )


def _inlined(schema: object, definitions: JsonSchemaValue) -> object:
    """With each `$ref` written out, since no chat template follows one."""
    if isinstance(schema, list):
        return [_inlined(each, definitions) for each in schema]
    if not isinstance(schema, dict):
        return schema
    if isinstance(reference := schema.get("$ref"), str):
        schema = definitions[reference.rpartition("/")[2]] | schema
        schema = {key: value for key, value in schema.items() if key not in ("$ref", "title")}
    return {key: _inlined(value, definitions) for key, value in schema.items()}
