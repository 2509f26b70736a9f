"""Writes solved branches as a plain schema, whose only applicators are `anyOf` and `$ref`.

Every keyword stands beside the type that it binds, and nothing is left to an engine's defaults.
"""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterator
from fractions import Fraction
from itertools import permutations
from typing import Literal, TypedDict

from pipeline.records.json_schema import SchemaDocument, Unsupported
from pipeline.records.values import Value
from pipeline.text.schemas.branches import TYPES, AllOf, Branch, Interval, distinct
from pipeline.text.schemas.patterns import translate
from pipeline.text.schemas.solving import Solver
from pipeline.text.shortest import Endless

_MAX_ARRAYS = 400  # that are listed to enforce uniqueItems: enough for five values in any order
_INT64 = 2**63  # neither engine reads a larger bound

Plain = TypedDict(
    "Plain",
    {
        "$defs": dict[str, "Plain"],
        "$ref": str,
        "anyOf": list["Plain"],
        "allOf": list["Plain"],  # only ever further patterns of a string
        "enum": list[Value],
        "type": str,
        "minimum": float,
        "maximum": float,
        "exclusiveMinimum": float,
        "exclusiveMaximum": float,
        "multipleOf": float,
        "minLength": int,
        "maxLength": int,
        "pattern": str,
        "format": str,
        "prefixItems": list["Plain"],
        "items": "Plain | Literal[False]",
        "minItems": int,
        "maxItems": int,
        "properties": dict[str, "Plain"],
        "patternProperties": dict[str, "Plain"],
        "additionalProperties": "Plain | Literal[False]",
        "required": list[str],
        "minProperties": int,
        "maxProperties": int,
    },
    total=False,
)


def subschemas(schema: Plain) -> Iterator[Plain]:
    """The schema and all that it holds."""
    yield schema
    inner = [*schema.get("anyOf", []), *schema.get("prefixItems", [])]
    inner += [*schema.get("properties", {}).values(), *schema.get("patternProperties", {}).values()]
    inner += [each for each in (schema.get("items"), schema.get("additionalProperties")) if each]
    for each in (*inner, *schema.get("$defs", {}).values()):
        yield from subschemas(each)


def drop_name_patterns(schema: Plain) -> None:
    """Let a property that is not named have any name, and any of the values that one may have."""
    values, rest = schema.pop("patternProperties").values(), schema["additionalProperties"]
    schema["additionalProperties"] = {"anyOf": [*values, *([] if rest is False else [rest])]}


class Writer:
    def __init__(self, document: SchemaDocument) -> None:
        self.solver = Solver(document)
        self.unenforced: set[str] = set()
        self._root = (document.root,)
        self._paths: dict[AllOf, str] = {}
        self._definitions: dict[str, Plain] = {}
        self._references: list[Plain] = []

    def write(self) -> Plain:
        if not self.solver.solve(self._root):
            raise Unsupported("no value can match it")
        schema = self._refer(self._root)
        self._check_finite()
        # xgrammar's masks are quickest when a rule has one user, so only shared ones stay apart.
        uses = Counter(reference["$ref"] for reference in self._references)
        shared = {}
        for reference in self._references:
            definition = self._definitions[path := reference["$ref"]]
            if uses[path] > 1 and definition:
                shared[path.rpartition("/")[2]] = definition
            else:
                del reference["$ref"]
                reference.update(definition)
        if shared:
            schema["$defs"] = shared
        return schema

    def _refer(self, schemas: AllOf) -> Plain:
        if schemas not in self._paths:
            path = self._paths[schemas] = f"#/$defs/d{len(self._paths)}"
            options = [o for branch in self.solver.solve(schemas) for o in self._options(branch)]
            if not options:
                raise Unsupported("a part of it requires itself")
            self._definitions[path] = options[0] if len(options) == 1 else {"anyOf": options}
        self._references.append({"$ref": self._paths[schemas]})
        return self._references[-1]

    def _member(self, schemas: AllOf) -> Plain | Literal[False]:
        return self._refer(schemas) if self.solver.solve(schemas) else False

    def _check_finite(self) -> None:
        def ends(schema: Plain) -> bool:
            if "$ref" in schema:
                return schema["$ref"] in finite
            if "anyOf" in schema:
                return any(map(ends, schema["anyOf"]))
            items = [*schema.get("prefixItems", []), schema.get("items") or {}]
            named = schema.get("properties", {})
            needed = [named[name] for name in schema.get("required", [])]
            closed = schema.get("additionalProperties") is False
            least = schema.get("minProperties", 0) if "patternProperties" not in schema else 0
            if closed and least and sum(map(ends, named.values())) < least:
                return False
            return all(map(ends, needed + items[: schema.get("minItems", 0)]))

        finite: set[str] = set()
        while endless := [path for path in self._definitions if path not in finite]:
            finite.update(path for path in endless if ends(self._definitions[path]))
            if finite.isdisjoint(endless):
                if self._paths[self._root] in endless:
                    raise Endless
                raise Unsupported("a part of it requires itself")

    def _options(self, branch: Branch) -> list[Plain]:
        self.unenforced.update(keyword for keyword, _ in branch.unenforced)
        if branch.values is not None:
            return _constants(list(branch.values))
        if branch.types == TYPES:
            return [{}]
        if "object" in branch.types:
            return [self._object(branch)]
        if "array" in branch.types:
            return self._unique(branch) or [self._array(branch)]
        return [self._string(branch) if "string" in branch.types else self._number(branch)]

    def _number(self, branch: Branch) -> Plain:
        whole = "number" not in branch.types
        schema: Plain = {"type": "integer" if whole else "number"}
        low, high, low_open, high_open = branch.bounds.whole() if whole else branch.bounds
        if -_INT64 <= low < _INT64:
            schema["exclusiveMinimum" if low_open else "minimum"] = low
        elif low > -math.inf:
            self.unenforced.add("minimum")
        if -_INT64 <= high < _INT64:
            schema["exclusiveMaximum" if high_open else "maximum"] = high
        elif high < math.inf:
            self.unenforced.add("maximum")
        if steps := branch.multiple_of:
            step = Fraction(
                math.lcm(*(each.numerator for each in steps)),
                1 if whole else math.gcd(*(each.denominator for each in steps)),
            )
            if step != 1 or not whole:
                schema["multipleOf"] = int(step) if step.denominator == 1 else float(step)
        return schema

    def _string(self, branch: Branch) -> Plain:
        schema: Plain = {"type": "string"}
        least, most = _counts(branch.length)
        if least:
            schema["minLength"] = least
        if most is not None:
            schema["maxLength"] = most
        if branch.formats:
            schema["format"] = branch.formats[0]
        if len(branch.formats) > 1:
            self.unenforced.add("format")
        if branch.patterns:
            schema["allOf"] = [{"pattern": self._regex(p, "pattern")} for p in branch.patterns]
        return schema

    def _regex(self, pattern: str, keyword: str) -> str:
        regex, exact = translate(pattern)
        if not exact:
            self.unenforced.add(keyword)
        return regex

    def _array(self, branch: Branch) -> Plain:
        least, most = _counts(branch.item_count)
        prefix: list[Plain] = []
        rest: Plain | Literal[False] = False
        for index in range(branch.prefix_length + 1):
            if index == most or (item := self._member(branch.item(index))) is False:
                break
            if index < branch.prefix_length:
                prefix.append(item)
            else:
                rest = item
        schema: Plain = {"type": "array", "items": rest}
        if prefix:
            schema["prefixItems"] = prefix
        if least:
            schema["minItems"] = least
        if most is not None and rest is not False:
            schema["maxItems"] = most
        if branch.unique and (most is None or most > 1):
            self.unenforced.add("uniqueItems")
        return schema

    def _unique(self, branch: Branch) -> list[Plain]:
        """Every array of distinct items, if the items come from a short list."""
        if not branch.unique or branch.prefix_length:
            return []
        if (values := _values(self.solver.solve(branch.item(0)))) is None:
            return []
        least, most = _counts(branch.item_count)
        sizes = range(least, min(len(values), len(values) if most is None else most) + 1)
        if sum(math.perm(len(values), size) for size in sizes[:8]) > _MAX_ARRAYS:
            return []
        return _constants([list(each) for size in sizes for each in permutations(values, size)])

    def _object(self, branch: Branch) -> Plain:
        names, rest = branch.names, branch.other_members
        patterns = self._by_pattern(branch)
        closed = not self.solver.solve(rest)
        if branch.property_names and (patterns or not closed):
            keys = [b for b in self.solver.solve(branch.property_names) if "string" in b.types]
            if (listed := _values(keys)) is not None:
                names = distinct([*names, *(name for name in listed if isinstance(name, str))])
                patterns, closed = {}, True
            elif len(keys) == 1 and not patterns:
                patterns, closed = {self._key_regex(keys[0]): self._refer(rest)}, True
            else:
                self.unenforced.add("propertyNames")
        properties = {}
        for name in names:
            allowed = all(schema.allows(name) for schema in branch.property_names)
            if allowed and (member := self._member(branch.member(name))) is not False:
                properties[name] = member
            elif name in branch.required:
                raise Unsupported("a part of it requires itself")
            elif patterns or not closed:
                properties[name] = {"enum": []}  # so that no other rule lets it in
        schema: Plain = {"type": "object", "properties": properties}
        schema["additionalProperties"] = False if closed else self._refer(rest)
        if patterns:
            schema["patternProperties"] = patterns
            if (properties or not closed) and self._patterns_overreach(branch):
                self.unenforced.add("patternProperties")
                drop_name_patterns(schema)
        if branch.required:
            schema["required"] = list(branch.required)
        least, most = _counts(branch.property_count)
        if least > len(branch.required):
            schema["minProperties"] = least
        if most is not None and (patterns or not closed or most < len(properties)):
            schema["maxProperties"] = most
        return schema

    def _by_pattern(self, branch: Branch) -> dict[str, Plain]:
        patterns = {}
        for pattern in branch.name_patterns:
            schemas: AllOf = ()
            for rule in branch.properties:
                if pattern in rule.patterns or not rule.patterns:
                    schemas += rule.patterns.get(pattern, rule.rest or ())
                elif rule.rest:  # a name may match this pattern and none of the rule's own
                    self.unenforced.add("additionalProperties")
            member = self._member(distinct(schemas))
            regex = self._regex(pattern, "patternProperties")
            patterns[regex] = {"enum": []} if member is False else member
        return patterns

    def _patterns_overreach(self, branch: Branch) -> bool:
        """Whether the patterns for names, as they are written here, could block a valid member."""

        def fields(schemas: AllOf) -> set[str]:
            return {name for each in self.solver.solve(schemas) for name in each.names}

        for pattern, schemas in (item for r in branch.properties for item in r.patterns.items()):
            if not translate(pattern).exact:
                return True
            # The pattern's object gets no other fields, and it binds a named property as well.
            named = (branch.member(name) for name in branch.names if re.search(pattern, name))
            if (own := fields(schemas)) and any(fields(member) - own for member in named):
                return True
        return False

    def _key_regex(self, key: Branch) -> str:
        least, most = _counts(key.length)
        lengths = [rf"(?s)^.{{{least},{'' if most is None else most}}}\Z"]
        patterns = [*key.patterns, *(lengths if least or most is not None else [])] or [""]
        if len(patterns) > 1 or key.unenforced or key.formats:
            self.unenforced.add("propertyNames")
        return self._regex(patterns[0], "propertyNames")


def _counts(interval: Interval) -> tuple[int, int | None]:
    low, high, _, _ = (interval & Interval(low=0)).whole()
    return int(low), int(high) if high < 2**31 else None


def _values(union: list[Branch]) -> list[Value] | None:
    """All that the branches allow, if they list it."""
    if any(branch.values is None for branch in union):
        return None
    values = (value for branch in union for value in branch.values or ())
    return list({repr(value): value for value in values}.values())


def _constants(values: list[Value]) -> list[Plain]:
    scalars = [value for value in values if not isinstance(value, dict | list)]
    others = [_constant(value) for value in values if isinstance(value, dict | list)]
    return [{"enum": scalars}, *others] if scalars else others


def _constant(value: Value) -> Plain:
    """An array or object is spelled out, because xgrammar would write it with other spacing."""
    if isinstance(value, list):
        prefix = list(map(_constant, value))
        return {"type": "array", "prefixItems": prefix, "items": False, "minItems": len(value)}
    if isinstance(value, dict):
        return {
            "type": "object",
            "properties": {name: _constant(member) for name, member in value.items()},
            "required": list(value),
            "additionalProperties": False,
        }
    return {"enum": [value]}
