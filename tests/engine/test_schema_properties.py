"""Random schemas: their grammars agree with the validator, or a warning says that they do not."""

import itertools
import json
import random
import re

from pipeline.text.schemas.patterns import none_of
from tests.engine.constrained import Constrained

NAMES = ["a", "b", "é"]
SCALARS = [None, True, False, -2, 0, 1, 2, 3, 6, -0.5, 0.75, 1.5, "", "a", "b", "ab", 'a"', "é\n1"]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]
PATTERNS = ["a", "^a", "b$", "^[^b]+$", r"^(a|$)", r"^a$|\d", "(?i)A.", r"^\S\D", "^(?!a)", r"a\b"]
PATTERNS += ["^(a|ab)$", "^b$"]


def random_value(rng, depth=2):
    match rng.randrange(4) if depth else None:
        case 0:
            return [random_value(rng, depth - 1) for _ in range(rng.randrange(4))]
        case 1:
            return {n: random_value(rng, depth - 1) for n in rng.sample(NAMES, rng.randrange(4))}
    return rng.choice(SCALARS)


def random_schema(rng, depth=2):
    def inner():
        return random_schema(rng, depth - 1) if rng.random() < 0.9 else rng.random() < 0.7

    def member():
        return {"$ref": "#"} if rng.random() < 0.05 else inner()

    def several():
        return [inner() for _ in range(rng.randint(1, 3))]

    def names():
        return rng.sample(NAMES, rng.randint(1, 2))

    def one_of(keywords, values):
        return lambda: {rng.choice(keywords.split()): rng.choice(values)}

    makers = [
        lambda: {"type": rng.choice(TYPES)},
        lambda: {"type": rng.sample(TYPES, 3)},
        lambda: {"enum": [random_value(rng, 1) for _ in range(4)]},
        one_of("minimum maximum exclusiveMinimum exclusiveMaximum", [-0.5, 0, 1, 1.5, 3]),
        one_of("multipleOf", [2, 3, 0.25]),
        one_of("minLength maxLength minItems maxItems minProperties maxProperties", [0, 1, 2]),
        one_of("pattern", PATTERNS),
        lambda: {"required": names()},
        lambda: {"dependentRequired": {rng.choice(NAMES): names()}},
        one_of("uniqueItems", [True]),
    ]
    nesting = [
        # Other properties are always spoken of, or the grammar would rightly admit none.
        lambda: {"properties": {n: member() for n in names()}, "additionalProperties": inner()},
        lambda: {"patternProperties": {rng.choice(PATTERNS): inner()}},
        lambda: {rng.choice(["not", "items", "contains", "propertyNames"]): inner()},
        lambda: {rng.choice(["allOf", "anyOf", "oneOf", "oneOf", "prefixItems"]): several()},
        lambda: {"if": inner(), "then": inner(), "else": inner()},
    ]
    schema = {}
    for make in rng.choices(makers + nesting * 2 * bool(depth), k=rng.randint(1, 3)):
        schema |= make()
    return schema


def in_any_order(value):
    if isinstance(value, list):
        yield from map(list, itertools.product(*map(in_any_order, value)))
    elif isinstance(value, dict):
        for names in itertools.permutations(value):
            for members in in_any_order([value[name] for name in names]):
                yield dict(zip(names, members, strict=True))
    else:
        yield value


def compare(model, seed):
    rng = random.Random(seed)
    schema = random_schema(rng)
    values = [*SCALARS, *(random_value(rng) for _ in range(40))]
    try:
        constrained = Constrained(model, schema)
    except ValueError:
        return False
    valid = [value for value in values if constrained.is_valid(json.dumps(value))]
    if all("checked only after" in warning for warning in constrained.warnings):
        for value in valid:
            assert any(map(constrained.admits, in_any_order(value))), (schema, value)
    if not any("checked" in warning for warning in constrained.warnings):
        for value in values:
            assert value in valid or not constrained.admits(value), (schema, value)
        for text in filter(None, (constrained.sample(rng) for _ in range(5))):
            # Only the parser can see a repeated key or a float that overflows.
            if not re.search(r"\d[eE]", text) and not repeats_a_key(text):
                assert constrained.is_valid(text), (schema, text)
    return not constrained.warnings


def repeats_a_key(text):
    objects = []
    json.loads(text, object_pairs_hook=objects.append)
    return any(len(dict(pairs)) < len(pairs) for pairs in objects)


def test_a_grammar_admits_just_what_is_valid_or_warns(byte_model):
    assert sum(compare(byte_model, seed) for seed in range(90)) > 30  # with no warning


def test_a_pattern_can_leave_out_some_words():
    rng = random.Random(0)
    texts = ["".join(each) for n in range(4) for each in itertools.product("a]\n", repeat=n)]
    for _ in range(50):
        words = rng.sample(texts, rng.randrange(5))
        assert {text for text in texts if not re.search(none_of(words), text)} == set(words)
