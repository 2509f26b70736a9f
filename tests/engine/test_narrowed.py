"""Which schemas the first release narrowed, against xgrammar given the schema as written."""

import json

import pytest
import xgrammar
from xgrammar.testing import _is_grammar_accept_string

from pipeline.text.schemas.narrowed import was_narrowed

TEXT = {"type": "string"}


@pytest.mark.parametrize(
    ("schema", "valid"),
    [
        ({"type": "array", "items": TEXT | {"maxLength": 9}}, ["a\nb"]),
        ({"properties": {"enum": TEXT | {"minLength": 1}}}, {"enum": '"'}),
        (TEXT | {"pattern": "^a|b$"}, "ax"),
        (TEXT | {"pattern": "^.+$"}, "\\"),
        (TEXT | {"pattern": r"^[a-z\s]+$"}, "a\tb"),
        ({"type": "number", "maximum": 1}, 0.12345678),
        ({"type": "object", "required": ["a"]}, {"a": 1}),
        ({"prefixItems": [TEXT]}, ["a", 1]),
        ({"properties": {"a": TEXT}, "anyOf": [{"properties": {"b": TEXT}}]}, {"a": ""}),
    ],
)
def test_a_schema_whose_grammar_blocked_a_valid_answer_was_narrowed(schema, valid):
    grammar = xgrammar.Grammar.from_json_schema(json.dumps(schema), any_whitespace=False)
    assert not _is_grammar_accept_string(grammar, json.dumps(valid))
    assert was_narrowed(json.dumps(schema))


@pytest.mark.parametrize(
    "schema",
    [
        {"properties": {"pattern": TEXT, "maxLength": TEXT}, "required": ["pattern"]},
        TEXT | {"pattern": r"^(ab|c)[0-9.]{3}\.$"},
        TEXT | {"enum": ["a"], "maxLength": 3},
        {"type": "integer", "minimum": 1, "examples": [TEXT | {"maxLength": 3}]},
        {"type": "array", "items": TEXT, "uniqueItems": True},
    ],
)
def test_other_schemas_were_not(schema):
    assert not was_narrowed(json.dumps(schema))
