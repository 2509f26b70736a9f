"""Which schemas release 0.1 narrowed, by giving them to xgrammar as they were written.

Its stored answers are valid, but the model may have been steered away from what it meant to write.
"""

import json
import re
from collections.abc import Iterator, Mapping
from functools import lru_cache

from pipeline.records.values import Value

_DATA = {"const", "enum", "default", "examples"}
_BY_NAME = {"properties", "patternProperties", "$defs", "definitions"}
_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
_FIELDS = {"properties", "required", "patternProperties", "additionalProperties"}
_APPLICATORS = {"$ref", "allOf", "anyOf", "oneOf"}
_CONDITIONS = {"if", "dependencies", "dependentRequired", "dependentSchemas"}
# A pattern had to match the whole string, and could match nothing that JSON escapes.
_ANCHORED = re.compile(r"\^(\[[^]]*\]|\([^()]*\)|[^|])*+(?<=\$)")
_MATCHES_ESCAPES = re.compile(r'\[\^|\\[sSWDnrt\\]|"|(?<!\\)\.(?![^[]*\])| -~')


@lru_cache(maxsize=1024)
def was_narrowed(schema_source: str) -> bool:
    """Whether that grammar may have blocked a valid answer that today's admits.

    It goes by the schema's keywords alone, and errs toward yes.
    """
    return any(map(_narrows, _subschemas(json.loads(schema_source))))


def _subschemas(node: Value) -> Iterator[Mapping[str, Value]]:
    if isinstance(node, list):
        for item in node:
            yield from _subschemas(item)
    elif isinstance(node, dict):
        yield node
        for keyword, value in node.items():
            if keyword in _BY_NAME and isinstance(value, dict):
                yield from _subschemas(list(value.values()))
            elif keyword not in _DATA:
                yield from _subschemas(value)


def _narrows(schema: Mapping[str, Value]) -> bool:
    given = schema.keys()
    if given & {"const", "enum"}:
        return False
    declared = schema.get("type")
    types = declared if isinstance(declared, list) else [declared]
    if "string" in types and _narrows_string(schema):
        return True
    if "number" in types and given & _BOUNDS:  # these had six decimals at most
        return True
    if "prefixItems" in given and not given & {"items", "unevaluatedItems"}:
        return True
    if given & _APPLICATORS and given & _FIELDS:
        return True
    if given & {"patternProperties", "propertyNames"} or (given & _CONDITIONS and given & _FIELDS):
        return True
    required, properties = schema.get("required"), schema.get("properties")
    named = properties.keys() if isinstance(properties, dict) else set()
    return isinstance(required, list) and any(name not in named for name in map(str, required))


def _narrows_string(schema: Mapping[str, Value]) -> bool:
    if isinstance(pattern := schema.get("pattern"), str):
        return not _ANCHORED.fullmatch(pattern) or bool(_MATCHES_ESCAPES.search(pattern))
    if schema.get("format") == "hostname":  # it had no capitals
        return True
    return "maxLength" in schema or bool(schema.get("minLength"))
