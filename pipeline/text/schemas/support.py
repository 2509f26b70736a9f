"""Which engine takes a schema, and what is left for validation to catch."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterator
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache
from typing import Literal, NamedTuple, TypeVar, cast

from pipeline.records.formats import FORMATS
from pipeline.records.json_schema import SchemaDocument, Unsupported
from pipeline.text.schemas.writing import Plain, Writer, drop_name_patterns, subschemas

Schema = TypeVar("Schema")

_SCHEMAS_BY_NAME = {"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"}
_BOUNDS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum")
# What llguidance may refuse, in the order in which it is given up.
_DISPENSABLE = ("minProperties", "maxProperties", "multipleOf", "maxLength", "minLength", *_BOUNDS)
_MAX_REMAINDERS = 100_000  # of a multipleOf: llguidance keeps a state for each, without limit
# The engines' own admit February 31 and an octet of 007, and no capital in a host name. Ours match
# nothing that JSON escapes, so xgrammar gets them right as patterns.
_CORRECTED_FORMATS = {"date", "date-time", "hostname", "ipv4", "ipv6"}
_LLGUIDANCE_FORMATS = {"duration", "email", "time", "uri", "uuid"}  # it gets the rest as patterns
_PLAIN_NAME = re.compile(r"[ !#-\[\]-~]*")


class Rewritten(NamedTuple):
    engine: Literal["xgrammar", "llguidance"]
    schema: Plain
    unenforced: list[str]  # keywords, of which the rewritten schema admits some breach
    inferred: list[str]  # types that a subschema implies and does not state

    def warnings(self) -> Iterator[str]:
        for keyword in self.unenforced:
            yield f"{keyword} is checked only after generating, so an answer may fail on it"
        for name in self.inferred:
            keyword = "properties" if name == "object" else "items"
            yield f"where it gives {keyword} and no type, only an {name} is generated"


def rewrite(source: str) -> Rewritten:
    """Raises `Unsupported`, or `Endless` for a schema that requires itself."""
    try:
        writer = Writer(SchemaDocument(json.loads(source)))
        schema = writer.write()
        parts = list(subschemas(schema))
    except (ValueError, TypeError, AttributeError, OverflowError, re.error) as error:
        raise Unsupported(str(error)) from error
    except RecursionError:
        raise Unsupported("its references go too deep") from None
    unenforced, inferred = writer.unenforced, sorted(writer.solver.inferred)
    if all(map(_suits_xgrammar, parts)):
        for part in parts:
            if part.get("format") in _CORRECTED_FORMATS:
                part["pattern"] = f"^{FORMATS[part.pop('format')]}$"
        return Rewritten("xgrammar", schema, sorted(unenforced), inferred)
    unenforced.update(keyword for part in parts for keyword in _fit_to_llguidance(part))
    # It intersects a named property with a pattern's value, and cannot if they are recursive.
    mixed = [part for part in parts if part.get("properties") and "patternProperties" in part]
    if mixed and _refuses(json.dumps(schema)):
        unenforced.add("patternProperties")
        for part in mixed:
            drop_name_patterns(part)
    return Rewritten("llguidance", schema, sorted(unenforced), inferred)


def without_max_length(schema: Schema) -> Schema:
    """A copy of a schema, as it was written or as it is rewritten, with no `maxLength` in it."""
    if isinstance(schema, list):
        return cast(Schema, [without_max_length(each) for each in schema])
    if not isinstance(schema, dict):
        return schema
    relaxed = {}
    for keyword, given in schema.items():
        if keyword in ("const", "enum"):  # values, which are no schemas
            relaxed[keyword] = given
        elif keyword in _SCHEMAS_BY_NAME and isinstance(given, dict):
            relaxed[keyword] = {name: without_max_length(each) for name, each in given.items()}
        elif keyword != "maxLength":
            relaxed[keyword] = without_max_length(given)
    return cast(Schema, relaxed)


def _suits_xgrammar(part: Plain) -> bool:
    match part.get("type"):
        case "string":  # under a length or a pattern, it admits no escape
            return part.keys() <= {"type", "format", "$defs"}
        case "number":  # under a bound, it admits six decimals
            return part.keys().isdisjoint({"multipleOf", *_BOUNDS})
        case "integer":
            return "multipleOf" not in part
        case "object":  # it tells a named property from another only if the name is plain ASCII
            told_apart = all(map(_PLAIN_NAME.fullmatch, part["properties"]))
            closed = part["additionalProperties"] is False
            return "patternProperties" not in part and (closed or told_apart)
    return part.get("enum") != []


def _fit_to_llguidance(part: Plain) -> Iterator[str]:
    """Take out of one subschema what llguidance refuses, and yield those keywords."""
    if "format" in part and part["format"] not in _LLGUIDANCE_FORMATS:
        pattern = f"^{FORMATS[part.pop('format')]}$"
        part["allOf"] = [*part.get("allOf", []), {"pattern": pattern}]
    if "multipleOf" in part and _remainders(part["multipleOf"]) > _MAX_REMAINDERS:
        del part["multipleOf"]
        yield "multipleOf"
    patterns = part.get("patternProperties", {})
    if patterns and _refused({"patternProperties": {pattern: {} for pattern in patterns}}):
        # They overlap, so any of their names may have any of their values.
        part["patternProperties"] = {"|".join(patterns): {"anyOf": list(patterns.values())}}
        if _refused({"patternProperties": {"|".join(patterns): {}}}):
            drop_name_patterns(part)
        yield "patternProperties"
    if "allOf" in part and _refused({"type": "string", "allOf": part["allOf"]}):
        del part["allOf"]
        yield "pattern"
    for keyword in _DISPENSABLE:
        if keyword in part and _refused(_outline(part)):
            del part[keyword]  # type: ignore[misc]
            yield keyword
    if "allOf" in part and _refused(_outline(part)):
        del part["allOf"]
        yield "pattern"
    if (decimals := _decimals(part.get("multipleOf", 1))) > 1:
        # For a multiple of 0.25 it wants 1.50 and not 1.5, so each length of fraction gets a step.
        step, plain = Fraction(str(part["multipleOf"])), _outline(part)
        for keyword in plain:
            del part[keyword]  # type: ignore[misc]
        steps = (math.lcm(int(step * 10**decimals), 10**n) / 10**decimals for n in range(decimals))
        part["anyOf"] = [plain | {"multipleOf": each} for each in steps]


def _decimals(step: float) -> int:
    return max(-int(Decimal(str(step)).as_tuple().exponent), 0)


def _remainders(step: float) -> int:
    return int(Fraction(str(step)) * 10 ** _decimals(step))


def _outline(part: Plain) -> Plain:
    """The subschema with any value in place of each member."""
    outline = part.copy()
    outline.pop("$defs", None)
    for keyword in "properties", "patternProperties":
        if keyword in part:
            members = part[keyword].items()
            outline[keyword] = {k: v if v.get("enum") == [] else {} for k, v in members}
    if part.get("additionalProperties"):
        outline["additionalProperties"] = {}
    return outline


def _refused(part: Plain) -> bool:
    # A part that no value matches is no fault: llguidance leaves it out.
    return _refuses(json.dumps({"anyOf": [part, {"type": "null"}]}))


@lru_cache(maxsize=1024)
def _refuses(source: str) -> bool:
    from llguidance import LLMatcher

    return LLMatcher.validate_grammar_with_warnings(llguidance_grammar(source))[0]


def llguidance_grammar(schema_source: str) -> str:
    """With xgrammar's spacing, and with the model free to split forced text into any tokens."""
    spelling = {
        "item_separator": ", ",
        "key_separator": ": ",
        "whitespace_flexible": False,
        "json_allow_general_unicode_escapes": True,
    }
    schema = json.dumps(json.loads(schema_source) | {"x-guidance": spelling})
    return f'%llguidance {{"no_forcing": true}}\nstart: %json {schema}'
