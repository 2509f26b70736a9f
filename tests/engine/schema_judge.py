"""Whether the grammar of a JSON Schema admits its valid instances and blocks its invalid ones.

An instance is spelled by `json.dumps`, and fed to the masks in the model's own tokens.

A grammar fixes the order of keys, and gives an object with `properties` no others. So an instance
is also tried with its keys in the schema's order, and a valid one without the fields that its
schema never mentions. `exact_as_written` makes neither allowance.
"""

import json
import re
from collections.abc import Iterator

import numpy as np

from pipeline.records import Constraint, Model
from pipeline.records.json_schema import SchemaDocument, Subschema
from pipeline.records.values import Columns, Value
from pipeline.steps.constraints import of_schema
from pipeline.text.grammar import Grammars
from pipeline.text.matchers import XGrammarMatcher
from pipeline.text.tokenizer import tokenizer_of


def applying(schema: Subschema, value: Value) -> Iterator[tuple[Subschema, str, Value]]:
    """The keywords that bind the value, in the order in which they are written."""
    for keyword, given in schema.keywords().items():
        inner: list[Subschema] = []
        match keyword, given:
            case "$ref", str(reference):
                inner = [schema.follow(reference)]
            case "allOf", list(parts):
                inner = list(map(schema.inner, parts))
            case "anyOf" | "oneOf", list(parts):
                options = list(map(schema.inner, parts))
                inner = [option for option in options if option.allows(value)][:1] or options
            case "if", _:
                taken = "then" if schema.inner(given).allows(value) else "else"
                inner = [schema.inner(schema.get(taken, True))]
            case _, dict(rules) if keyword.startswith("dependen") and isinstance(value, dict):
                for name in filter(value.__contains__, rules):
                    yield schema, "required", [name]
                    rule = rules[name]
                    needs = schema.inner({"required": rule} if isinstance(rule, list) else rule)
                    yield from applying(needs, value)
            case _:
                yield schema, keyword, given
        for each in inner:
            yield from applying(each, value)


def arranged(schemas: list[Subschema], value: Value, prune: bool) -> Value:
    """The value with its keys in the schemas' order, and if asked without unmentioned fields."""
    keywords = [each for schema in schemas for each in applying(schema, value)]

    def members(key: str | int) -> list[Subschema]:
        found = []
        for schema, keyword, given in keywords:
            match keyword, given, key:
                case "properties", dict(), str() if key in given:
                    found.append(schema.inner(given[key]))
                case "patternProperties", dict(), str():
                    found += [schema.inner(v) for k, v in given.items() if re.search(k, key)]
                case "additionalProperties", dict(), str() if not found:
                    found.append(schema.inner(given))
                case "items" | "prefixItems", list(), int():
                    found += map(schema.inner, given[key : key + 1])
                case "items", dict(), int():
                    found.append(schema.inner(given))
        return found

    if isinstance(value, list):
        return [arranged(members(index), item, prune) for index, item in enumerate(value)]
    if not isinstance(value, dict):
        return value
    declared = [name for _, keyword, given in keywords if keyword == "properties" for name in given]
    required = [name for _, keyword, given in keywords if keyword == "required" for name in given]
    asks = any(k in ("additionalProperties", "unevaluatedProperties") for _, k, _ in keywords)
    others = [name for name in value if members(name) or asks or not (prune and declared)]
    names = [name for name in dict.fromkeys(declared + required + others) if name in value]
    return {name: arranged(members(name), value[name], prune) for name in names}


class Judge:
    def __init__(self, model: Model) -> None:
        self._tokenizer, self.warnings = tokenizer_of(model), list[str]()
        self._grammars = Grammars(self._tokenizer, len(self._tokenizer.vocab), self.warnings.append)
        self._mask = np.empty_like(self._grammars.vocabulary.allowed[None])

    def admits(self, constraint: Constraint, instance: Value) -> bool:
        """Whether the masks let a model write the instance and then stop."""
        matcher = self._grammars.matcher(constraint)
        tokens = self._tokenizer.encode(json.dumps(instance, ensure_ascii=False))
        for token in [*tokens, self._grammars.vocabulary.stops[0]]:
            matcher.fill(self._mask, [], None)
            if not int(self._mask[0, token // 32]) >> token % 32 & 1:
                return False
            matcher.accept(token)
        return True

    def verdicts(self, schema: Columns, valid: list[Value], invalid: list[Value]) -> list[str]:
        self.warnings.clear()
        try:
            constraint = of_schema(json.dumps(schema)).constraint
            assert constraint
            matcher = self._grammars.matcher(constraint)
        except ValueError as error:
            self.warnings.append(str(error))
            return ["refused"]
        verdicts = ["xgrammar" if isinstance(matcher, XGrammarMatcher) else "llguidance"]
        blocked = [each for each in valid if not self.admits(constraint, each)]
        admitted = any(self.admits(constraint, each) for each in invalid)
        if not blocked and not admitted:
            verdicts.append("exact_as_written")
        root = SchemaDocument(schema).root
        if not all(self.admits(constraint, arranged([root], each, True)) for each in blocked):
            said = any("may block a valid answer" in each for each in self.warnings)
            return [*verdicts, "blocks_valid" if said else "blocks_valid_silently"]
        if admitted or any(self.admits(constraint, arranged([root], i, False)) for i in invalid):
            said = any("after generating" in each for each in self.warnings)
            return [*verdicts, "admits_invalid" if said else "admits_invalid_silently"]
        return [*verdicts, "exact"]
