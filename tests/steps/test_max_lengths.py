"""Which strings count as cut by maxLength, where the engine did not look."""

import json

import pytest

from pipeline.records import Answer
from pipeline.steps.constraints import cut_strings, of_schema

SHORT = {"type": "string", "maxLength": 8}


def cut(schema, value, seen=None):
    answer = Answer("k", json.dumps(value), cut_strings=seen)
    return cut_strings(answer, value, of_schema(json.dumps(schema)))


@pytest.mark.parametrize(
    ("schema", "text", "is_cut"),
    [
        (SHORT, "Once upo", True),
        (SHORT, "昔々ある所におじ", True),
        ({"anyOf": [SHORT, {"type": "null"}]}, "Once upo", True),
        (SHORT, "Once up", False),
        (SHORT, "It sank.", False),
        (SHORT, "9f86d081", False),
        (SHORT, "SW1A 1AA", False),
        (SHORT | {"minLength": 8}, "Once upo", False),
        (SHORT | {"pattern": "^[A-Z]"}, "Once upo", False),
        ({"allOf": [SHORT, {"enum": ["low tide"]}]}, "low tide", False),
        ({"anyOf": [SHORT, {"type": "string"}]}, "Once upo", False),
    ],
)
def test_unfinished_prose_that_fills_its_limit_is_cut(schema, text, is_cut):
    assert cut(schema, text) == [[]] * is_cut


def test_each_string_is_judged_alone_and_the_engine_knows_better():
    schema = {"properties": {"tags": {"items": {"$ref": "#/$defs/s"}}}, "$defs": {"s": SHORT}}
    value = {"tags": ["a b", "Once upo"], "free": "Once upo"}
    assert cut(schema, value) == [["tags", 1]]
    assert cut(schema, value, seen=[]) == []
    assert cut(schema, value, seen=[["tags", 0], ["tags", 7]]) == [["tags", 0], ["tags"]]
