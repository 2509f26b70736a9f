"""Settles which values some subschemas allow together: branches of one type, with no exclusions."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import replace

from pipeline.records.json_schema import SchemaDocument, Subschema, Unsupported
from pipeline.records.values import Value
from pipeline.text.schemas.branches import (
    ANYTHING,
    MAX_BRANCHES,
    TYPES,
    AllOf,
    Branch,
    Interval,
    Properties,
    type_of,
)
from pipeline.text.schemas.negation import Inexpressible, difference
from pipeline.text.schemas.patterns import words_of
from pipeline.text.schemas.reading import Reader, Union

_MAX_STEPS = 100_000  # intersections can multiply without end in sight
_FINITE: dict[str, tuple[Value, ...]] = {"boolean": (True, False), "null": (None,)}


class Solver:
    def __init__(self, document: SchemaDocument) -> None:
        self._reader, self._nothing = Reader(), (document.root.inner(False),)
        self._solved: dict[AllOf, Union | None] = {}  # None while it is being solved
        self._steps = 0
        self.inferred: set[str] = set()  # types that were implied and not stated

    def solve(self, schemas: AllOf) -> Union:
        if schemas not in self._solved:
            self._solved[schemas] = None
            union = self._reader.all_of(schemas)
            self._solved[schemas] = [s for branch in union for s in self._settle(branch, schemas)]
        solved = self._solved[schemas]
        return [ANYTHING] if solved is None else solved

    def _settle(self, whole: Branch, schemas: AllOf) -> Union:
        if whole.values is not None:
            # Validating each of a long list of words would take time that grows as its square.
            if whole == Branch(frozenset({"string"}), whole.values):
                return _listed([v for v in whole.values if isinstance(v, str)])
            return _listed([v for v in whole.values if all(s.allows(v) for s in schemas)])
        if whole == ANYTHING:
            return [whole]
        # A schema with `properties` and no `type` allows any string, but nobody means that.
        has_members = whole.declared or whole.other_members
        if whole.types == TYPES and (has_members or whole.items):
            meant = "object" if has_members else "array"
            if union := self._settle(replace(whole, types=frozenset({meant})), schemas):
                self.inferred.add(meant)
                return union
        union = []
        for branch in whole.by_type():
            if values := _FINITE.get(min(branch.types)):
                union += self._settle(replace(branch, values=values), schemas)
            elif (closed := self._closed(branch)) and (pieces := self._exclude(closed)):
                union += pieces
            else:
                union += self._exclude(branch)
        return union

    def _closed(self, branch: Branch) -> Branch | None:
        """An object with `properties` gets no others, unless its schema asks for them."""
        if not any(branch.declared) or any(each.rest is not None for each in branch.properties):
            return None
        named, patterns = dict.fromkeys(branch.names, ()), dict.fromkeys(branch.name_patterns, ())
        return branch & Branch(properties=(Properties(named, patterns, self._nothing),))

    def _exclude(self, branch: Branch) -> Union:
        union = [replace(branch, excluded=())] if self._possible(branch) else []
        for keyword, schema in branch.excluded:
            pieces: Union = []
            for each in union:
                try:
                    pieces += self._subtract(each, schema, keyword)
                except Inexpressible:
                    pieces.append(each.without(keyword))
            union = pieces if len(pieces) <= MAX_BRANCHES else [b.without(keyword) for b in union]
        return union

    def _subtract(self, branch: Branch, schema: Subschema, keyword: str) -> Union:
        union = [branch]
        for whole in self._reader.read(schema):
            for other in whole.by_type():
                if other.values is not None:
                    same = (v for v in other.values if type_of(v) in other.types & branch.types)
                    other = replace(other, values=tuple(filter(schema.allows, same)))
                union = [piece for each in union for piece in self._outside(each, other, keyword)]
                if len(union) > MAX_BRANCHES:
                    raise Inexpressible
        return union

    def _outside(self, branch: Branch, other: Branch, keyword: str) -> Iterator[Branch]:
        if not self._possible(both := branch & other):
            yield branch
            return
        yield from filter(self._possible, difference(branch, other, keyword, self._nothing))
        # What the other branch itself excludes is outside it too.
        for _, schema in other.excluded if other.values is None else ():
            for each in self._reader.read(schema):
                if not self._possible(again := replace(both, excluded=()) & each):
                    continue
                if again.values is not None:
                    raise Inexpressible
                for typed in again.by_type():
                    yield from self._exclude(typed)

    def _possible(self, branch: Branch) -> bool:
        """False only if it is certain that no value matches a branch of one type."""
        self._steps += 1
        if self._steps > _MAX_STEPS:
            raise Unsupported("it has too many combinations")
        if not branch.types or branch.values == ():
            return False
        if "object" in branch.types:
            return self._possible_object(branch)
        if "array" in branch.types:
            count = (branch.item_count & Interval(low=0)).whole()
            needed = range(int(min(count.low, branch.prefix_length + 1)))
            return not count.empty and all(self.solve(branch.item(index)) for index in needed)
        if "string" in branch.types:
            # Such patterns often tell the options of a `oneOf` apart, as a `const` would.
            for words in filter(None, map(words_of, branch.patterns)):
                if not any(all(re.search(p, word) for p in branch.patterns) for word in words):
                    return False
            return not (branch.length & Interval(low=0)).whole().empty
        return not (branch.bounds if "number" in branch.types else branch.bounds.whole()).empty

    def _possible_object(self, branch: Branch) -> bool:
        if not all(self.solve(branch.member(name)) for name in branch.required):
            return False
        if not all(s.allows(name) for name in branch.required for s in branch.property_names):
            return False
        most = math.inf
        if branch.property_count.low >= 0 and not (
            branch.name_patterns or self.solve(branch.other_members)
        ):
            most = sum(bool(self.solve(branch.member(name))) for name in branch.names)
        return not (branch.property_count & Interval(len(branch.required), most)).whole().empty


def _listed(values: list[Value]) -> Union:
    return [Branch(frozenset(map(type_of, values)), tuple(values))] if values else []
