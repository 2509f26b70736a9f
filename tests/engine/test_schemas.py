"""What the grammar of a JSON Schema lets a model write, keyword by keyword."""

import json
import random

import pytest

from pipeline.records.formats import FORMATS
from pipeline.steps.constraints import of_schema
from pipeline.text.matchers import LLGuidanceMatcher, XGrammarMatcher
from tests.engine.constrained import Constrained
from tests.engine.schema_judge import Judge

TEXT, WHOLE, NUMBER = {"type": "string"}, {"type": "integer"}, {"type": "number"}
ARRAY, OBJECT = {"type": "array"}, {"type": "object"}
DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}


def having(**properties):
    return OBJECT | {"properties": properties, "required": list(properties)}


def allowing(**properties):
    return OBJECT | {"properties": properties}


# Each has a schema, values that it admits, and values that it blocks.
EXACT = {
    "a length counts an escape as one character": (
        TEXT | {"minLength": 2, "maxLength": 3},
        ['"\\\n', "é日本", "\x01\t"],
        ["\n", "four"],
    ),
    "a pattern is searched for": (TEXT | {"pattern": "[A-Z]{2}"}, ['to "NZ"\n'], ["Nz"]),
    "each anchor binds its own end": (
        TEXT | {"pattern": "^re:|!$"},
        ["re: tea", "tea!"],
        ["a re:", "!a"],
    ),
    "a pattern admits escapes": (TEXT | {"pattern": "^[^;]*$"}, ['\\"\t'], ["a;"]),
    "a pattern may ban an escape": (TEXT | {"pattern": '^[^"]*$'}, ["\\\n"], ['"']),
    "a length binds beside a pattern": (
        TEXT | {"pattern": "^x+$", "maxLength": 2},
        ["xx"],
        ["xxx", "y"],
    ),
    "a date is in the calendar": (
        TEXT | {"format": "date"},
        ["2024-02-29", "2000-02-29"],
        ["2023-02-29", "1900-02-29", "2024-04-31"],
    ),
    "a format binds beside a length": (
        TEXT | {"format": "hostname", "maxLength": 6},
        ["Ab.org"],
        ["abc.org", "a b"],
    ),
    "a bounded number has any decimals": (NUMBER | {"maximum": 1}, [0.123456789], [1.000000001]),
    "an integer's bound may be a fraction": (WHOLE | {"maximum": 2.5}, [2], [3]),
    "a multiple is counted in decimal": (NUMBER | {"multipleOf": 0.01}, [19.99, 0.5, 3], [0.015]),
    "a keyword with no type binds its own type": ({"maximum": 0}, [0, "one"], [1]),
    "draft 4 has a flag for an open bound": (
        DRAFT_4 | WHOLE | {"maximum": 4, "exclusiveMaximum": True},
        [3],
        [4],
    ),
    "older drafts write a tuple as items": (
        DRAFT_7 | ARRAY | {"items": [WHOLE, TEXT], "additionalItems": False},
        [[1, "a"], [1]],
        [["a"], [1, "a", 2]],
    ),
    "an older draft need not be named": (ARRAY | {"items": [WHOLE]}, [[1, "a"]], [["a"]]),
    "items may follow a prefix": (ARRAY | {"prefixItems": [WHOLE]}, [[1, None]], [[None]]),
    "a count needs no items": (ARRAY | {"minItems": 2}, [[{}, "a"]], [[1]]),
    "items from a short list are unique": (
        ARRAY | {"items": {"enum": ["n", "s", "e"]}, "uniqueItems": True},
        [[], ["e", "n", "s"]],
        [["n", "s", "n"]],
    ),
    "a constant is spaced as other values are": (
        {"const": {"a": [1, 2]}},
        [{"a": [1, 2]}],
        [{"a": [1]}],
    ),
    "an enum obeys the keywords beside it": ({"enum": [1, 7, "a"], "maximum": 5}, [1, "a"], [7]),
    "required needs no properties": (OBJECT | {"required": ["k"]}, [{"k": []}], [{}, {"j": 1}]),
    "required may go beyond properties": (
        allowing(a=WHOLE) | {"required": ["b"]},
        [{"a": 1, "b": "x"}],
        [{"a": 1}],
    ),
    "a count needs no properties": (OBJECT | {"minProperties": 1}, [{"z": 0}], [{}]),
    "a property may be forbidden": (
        allowing(old=False) | {"additionalProperties": True},
        [{"new": 1}],
        [{"old": 1}],
    ),
    "a name's pattern is searched for": (
        OBJECT | {"patternProperties": {"_id$": WHOLE}},
        [{"user_id": 1, "name": "a"}],
        [{"user_id": "a"}],
    ),
    "names may have a schema": (
        OBJECT | {"propertyNames": {"maxLength": 2}},
        [{"en": 1}],
        [{"eng": 1}],
    ),
    "allOf adds to the schema's own properties": (
        having(x=WHOLE) | {"allOf": [having(y=TEXT), allowing(x={"minimum": 5})]},
        [{"x": 5, "y": ""}],
        [{"x": 5}, {"x": 4, "y": ""}],
    ),
    "keywords bind beside a $ref": (
        {"$ref": "#/$defs/p", "$defs": {"p": having(x=WHOLE)}} | having(y=TEXT),
        [{"x": 1, "y": ""}],
        [{"x": 1}, {"y": ""}],
    ),
    "older drafts ignore keywords beside a $ref": (
        DRAFT_7 | {"definitions": {"n": WHOLE}, "$ref": "#/definitions/n", "maximum": 1},
        [2],
        ["a"],
    ),
    "a $ref may name an anchor": (
        ARRAY | {"items": {"$ref": "#n"}, "$defs": {"x": WHOLE | {"$anchor": "n"}}},
        [[1]],
        [["a"]],
    ),
    "a $ref in an example is data": (WHOLE | {"examples": [{"$ref": "far.json"}]}, [1], ["a"]),
    "a schema may hold itself": (
        allowing(tag=TEXT | {"maxLength": 1}, kid={"$ref": "#"}),
        [{"kid": {"tag": "\n", "kid": {}}}],
        [{"kid": {"tag": "ab"}}],
    ),
    "keywords bind beside anyOf": (
        allowing(tel=WHOLE, fax=WHOLE) | {"anyOf": [{"required": ["tel"]}, {"required": ["fax"]}]},
        [{"fax": 1}, {"tel": 1, "fax": 2}],
        [{}, {"tel": "a"}],
    ),
    "oneOf leaves out what matches two": (
        WHOLE | {"oneOf": [{"maximum": 20}, {"minimum": 10}]},
        [9, 21],
        [10, 20],
    ),
    "patterns may tell the options of oneOf apart": (
        {
            "oneOf": [
                having(op=TEXT | {"pattern": "^(and|or)$"}, of=ARRAY | {"items": {"$ref": "#"}}),
                having(op=TEXT | {"pattern": "^not$"}, of={"$ref": "#"}),
            ]
        },
        [{"op": "not", "of": {"op": "or", "of": []}}],
        [{"op": "not", "of": []}],
    ),
    "not leaves out some words": (
        TEXT | {"not": {"enum": ["n/a", ""]}},
        ["n", "n/ab"],
        ["n/a", ""],
    ),
    "if chooses between then and else": (
        having(ok={"type": "boolean"}, why={})
        | {
            "if": allowing(ok={"const": False}),
            "then": having(why=TEXT),
            "else": having(why=WHOLE),
        },
        [{"ok": False, "why": "a"}, {"ok": True, "why": 1}],
        [{"ok": False, "why": 1}, {"ok": True, "why": "a"}],
    ),
    "one property may require another": (
        allowing(lat=WHOLE, lon=WHOLE) | {"dependentRequired": {"lat": ["lon"]}},
        [{"lon": 1}, {"lat": 1, "lon": 1}],
        [{"lat": 1}],
    ),
    "unevaluatedProperties sees into allOf": (
        {"allOf": [allowing(a=WHOLE)], "unevaluatedProperties": TEXT},
        [{"a": 1, "b": ""}],
        [{"a": 1, "b": 1}],
    ),
}


@pytest.mark.parametrize(("schema", "admitted", "blocked"), EXACT.values(), ids=EXACT)
def test_a_keyword_is_enforced_exactly(byte_model, schema, admitted, blocked):
    constrained = Constrained(byte_model, schema)
    assert list(filter(constrained.admits, admitted + blocked)) == admitted
    assert all(constrained.is_valid(json.dumps(value)) for value in admitted)
    assert not constrained.warnings


@pytest.mark.parametrize(
    ("keyword", "schema", "valid", "invalid"),
    [
        ("uniqueItems", ARRAY | {"items": TEXT, "uniqueItems": True}, ["a", "b"], ["a", "a"]),
        ("contains", ARRAY | {"contains": TEXT}, [1, "a"], [1]),
        ("pattern", TEXT | {"pattern": "^(?!un)[a-z]+$"}, "tidy", "untidy"),
        ("pattern", TEXT | {"pattern": r"\bend"}, "the end.", "bend"),
        ("pattern", TEXT | {"pattern": r"^(.)\1$"}, "oo", "on"),
        ("maximum", WHOLE | {"maximum": 2**70}, 5, 2**71),
        ("not", TEXT | {"not": {"pattern": "x"}}, "y", "x"),
        (
            "patternProperties",
            OBJECT | {"patternProperties": {"^(?!_)": WHOLE}},
            {"_note": "a"},
            {"count": "a"},
        ),
        (
            "patternProperties",
            allowing(up={"$ref": "#"}) | {"patternProperties": {"^u": {"$ref": "#"}}},
            {"up": {"under": {}}},
            {"up": {"under": 1}},
        ),
        (
            "patternProperties",
            allowing(en=allowing(a=WHOLE)) | {"patternProperties": {"^..$": allowing(b=WHOLE)}},
            {"en": {"a": 1, "b": 2}},
            {"fr": {"b": "c"}},
        ),
    ],
)
def test_what_no_engine_enforces_is_named_and_validated(
    byte_model, keyword, schema, valid, invalid
):
    constrained = Constrained(byte_model, schema)
    (warning,) = constrained.warnings
    assert f": {keyword} is checked only after generating" in warning
    assert constrained.admits(valid) and constrained.is_valid(json.dumps(valid))
    assert not constrained.is_valid(json.dumps(invalid))


def test_a_type_that_is_only_implied_is_assumed_and_named(byte_model):
    constrained = Constrained(byte_model, {"properties": {"a": WHOLE}})
    assert constrained.admits({"a": 1}) and not constrained.admits("a")
    assert "only an object is generated" in constrained.warnings[0]


@pytest.mark.parametrize(
    "schema",
    [
        allowing(loop={"$ref": "#/$defs/l"}) | {"$defs": {"l": having(l={"$ref": "#/$defs/l"})}},
        DRAFT_7 | allowing(a={"$ref": "#n"}) | {"$defs": {"n": {"$anchor": "n", "const": 1}}},
    ],
)
def test_a_schema_that_cannot_be_rewritten_is_used_as_written(byte_model, schema):
    constrained = Constrained(byte_model, schema)
    assert constrained.admits({}) and not constrained.admits([])
    assert "may block a valid answer" in constrained.warnings[0]


def test_only_a_schema_that_needs_llguidance_gets_it(byte_model):
    plain = having(a=TEXT, b=WHOLE | {"minimum": 1}, c={"anyOf": [NUMBER, {"enum": ["x"]}]})
    assert isinstance(Constrained(byte_model, plain).matcher(), XGrammarMatcher)
    short = having(a=TEXT | {"maxLength": 9})
    assert isinstance(Constrained(byte_model, short).matcher(), LLGuidanceMatcher)


@pytest.mark.parametrize("name", [TEXT, TEXT | {"maxLength": 3}], ids=["xgrammar", "llguidance"])
def test_a_draft_gets_the_masks_of_single_steps_and_leaves_no_trace(byte_model, name):
    constrained = Constrained(byte_model, having(name=name))
    drafting, stepping = constrained.matcher(), constrained.matcher()
    legal = constrained.tokens('{"name": "é"}')
    assert drafting.legal_part([*legal[:-1], *constrained.tokens("]}")]) == legal[:-1]
    assert drafting.legal_part([*legal, constrained.stop]) == legal
    for mask, token in zip(constrained.masks(drafting, legal), legal, strict=False):
        assert (mask == constrained.masks(stepping)[0]).all()
        assert not stepping.exhausted and stepping.accept(token)
    assert stepping.exhausted
    assert drafting.forced_text() == '{"name": "'


def test_the_constraint_holds_the_schema_as_it_was_written():
    """Stored answers are found by a hash of it."""
    text = '{"maxLength": 3, "allOf": [{"type": "string"}], "title": "caf\\u00e9"}'
    assert of_schema(text).constraint.source == text


@pytest.mark.parametrize(
    ("schema", "valid", "invalid", "verdict"),
    [
        (having(a=WHOLE, b=WHOLE), {"c": 3, "b": 2, "a": 1}, {"a": 1}, "exact"),
        (WHOLE, "mislabelled", "a", "blocks_valid_silently"),
        (having(a=WHOLE, b=WHOLE), {"a": 1, "b": 2}, {"b": 2, "a": 1}, "admits_invalid_silently"),
        (ARRAY | {"uniqueItems": True}, [1], [1, 1], "admits_invalid"),
        ({"$ref": "#"}, 1, 2, "refused"),
    ],
)
def test_the_benchmark_tells_each_kind_of_miss(byte_model, schema, valid, invalid, verdict):
    assert Judge(byte_model).verdicts(schema, [valid], [invalid])[-1] == verdict


FORMAT_EXAMPLES = {
    "date": ("2024-02-29", "next Tuesday"),
    "date-time": ("2024-02-29T10:00:07.5Z", "2024-02-29T10:00:075Z"),
    "duration": ("P1DT2H", "two hours"),
    "email": ("tern@example.org", "tern at example.org"),
    "hostname": ("Port-1.example.org", "port-"),
    "ipv4": ("192.0.2.7", "192.0.2.007"),
    "ipv6": ("2001:db8::192.0.2.7", "2001::db8::1"),
    "json-pointer": ("/a~1b/0", "a/b"),
    "relative-json-pointer": ("1/a", "/a"),
    "time": ("10:00:00+01:00", "10:00:00Z\n"),
    "uri": ("https://example.org/a?b=%20#c", "example.org"),
    "uri-reference": ("../a#b", "a b"),
    "uri-template": ("/ports/{name}", "/ports/{name"),
    "uuid": ("123e4567-e89b-12d3-a456-426614174000", "123e4567"),
}


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("length", [{}, {"maxLength": 90}], ids=["xgrammar", "llguidance"])
def test_the_masks_and_the_validator_agree_on_a_format(byte_model, name, length):
    grammar = Constrained(byte_model, TEXT | {"format": name} | length)
    good, bad = FORMAT_EXAMPLES[name]
    assert grammar.admits(good) and grammar.is_valid(json.dumps(good))
    assert not grammar.admits(bad) and not grammar.is_valid(json.dumps(bad))
    rng = random.Random(0)
    written = filter(None, (grammar.sample(rng) for _ in range(15)))
    assert [text for text in written if not grammar.is_valid(text)] == []
