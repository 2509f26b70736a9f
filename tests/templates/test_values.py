"""A value is never invented."""

import math
import re
from decimal import Decimal

import pytest

from pipeline.templates import Condition, Expression, RenderError, as_number
from pipeline.templates.filters import FILTERS
from tests.templates.test_templates import Row, render

NULLS = pytest.mark.parametrize("null", [None, math.nan])
PNG = b"\x89PNG\r\n"


def evaluate(source, **columns):
    return Expression(source, "here").evaluate(Row(columns))


@NULLS
def test_null_stays_null_through_every_filter(null):
    for name in FILTERS.keys() - {"default", "d", "tojson"}:
        assert evaluate(f"note | {name}", note=null) is None, name
        assert evaluate(f"notes | map('{name}')", notes=[null]) == [None], name


@pytest.mark.parametrize(("value", "leak"), [(None, "none"), (math.nan, "nan"), (PNG, "png")])
def test_no_filter_prints_a_null_or_bytes_that_is_nested(value, leak):
    printed = []
    for name in FILTERS:
        for column in [value], {"a": value}, [{"a": value}], [["a", value]]:
            try:
                printed.append(render(f"{{{{ column | {name} }}}}", column=column))
            except RenderError:
                continue
    assert printed and leak not in "".join(printed).lower()


@NULLS
@pytest.mark.parametrize(
    "source",
    [
        "{{ note }}",
        "{{ note | trim | upper }}",
        "{{ 'x' ~ note }}",
        "{{ 'x' + note }}",
        "{{ '%s' % note }}",
        "{{ '%s %d' % (1, note) }}",
        "{{ '%(a)r' % {'a': note} }}",
        "{{ '%s' | format(note) }}",
        "{{ '%(a)s' | format(a=note) }}",
        "{{ '{}'.format(note) }}",
        "{{ '{0[0]!r:>9}'.format([note]) }}",
        "{{ '{a:.2f}'.format_map({'a': note}) }}",
        "{{ ('{}' | attr('format'))(note) }}",
        "{{ ', '.join([note]) }}",
        "{{ 'a'.replace('a', note) }}",
        "{{ [note] | join }}",
        "{{ [1, 2] | join(note) }}",
        "{{ [{'a': note}] | join(attribute='a') }}",
        "{{ [note] | map('trim') | join }}",
        "{{ 'a' | replace('a', note) }}",
        "{{ [note] }}",
        "{{ (1, note) }}",
        "{{ {note: 1} }}",
        "{{ {'a': [note]} | string }}",
        "{{ {'a': note}.values() }}",
        "{{ [1, note] | sum }}",
        "{{ [1, note] | max }}",
        "{{ [1, note] | sort }}",
        "{{ note | int >= 4 }}",
        "{{ note | length > 0 }}",
        "{{ note * 2 }}",
        "{{ -note }}",
        "{{ note.field }}",
        "{{ 'a' in note }}",
        "{% for each in note %}{% endfor %}",
        "{% macro m(a) %}{{ a | trim }}{% endmacro %}{{ m(note) }}",
        "{% set s | trim %}{{ note | trim }}{% endset %}{{ s }}",
        "{% filter replace('a', note) %}a{% endfilter %}",
    ],
)
def test_null_fails_where_it_is_used_and_is_named(source, null):
    name = "a" if "macro" in source else "note"
    with pytest.raises(RenderError, match=rf"^{name}(.field)?: a value is null; .*default"):
        render("{{ other or '' }}" * ("~" in source) + source, note=null, other=None)


@pytest.mark.parametrize(
    "source",
    [
        "{{ none | trim }}",
        "{{ 'a' ~ none }}",
        "{{ 'a' | regex_search('b') | lower }}",
        "{% filter regex_search('b') %}a{% endfilter %}",
    ],
)
def test_a_null_of_the_templates_own_fails_too(source):
    with pytest.raises(RenderError, match=r"^a value is null"):
        render(source)


@NULLS
@pytest.mark.parametrize(
    ("source", "text"),
    [
        ("note or '-'", "-"),
        ("o.b or o['b'] or '-'", "-"),
        ("note | trim or '-'", "-"),
        ("note | default('-')", "-"),
        ("note | regex_search('N') | default('-')", "-"),
        ("note | int(default=0)", "0"),
        ("note is none and note == none and note != 'a' and note not in [1]", "True"),
        ("o | tojson", '{"a": 1, "b": null}'),
        ("[o] | join(attribute='a')", "1"),
        ("'{a} %(a)s'.format(**o) % o", "1 1"),
        ("o.values() | reject('none') | join", "1"),
    ],
)
def test_a_job_can_allow_for_null(source, text, null):
    assert render(f"{{{{ {source} }}}}", note=null, o={"a": 1, "b": null}) == text


@pytest.mark.parametrize(
    ("text", "number"),
    [(" 9 \n", 9), ("3.5", 3.5), ("-2", -2), ("+.5e1", 5), ("007", 7), ("9" * 30, 10**30 - 1)],
)
def test_text_that_plainly_is_a_number(text, number):
    assert as_number(text) == number
    assert evaluate("[t | int, t | float, t | abs]", t=text) == [
        int(number),
        float(number),
        abs(number),
    ]


@pytest.mark.parametrize(
    "value", ["**9**", "nan", "inf", "1e999", "1_0", "1,000", "8/10", "", "0x1f", [1], math.inf]
)
def test_what_is_no_number_fails_unless_the_job_gives_a_default(value):
    assert as_number(value) is None
    for name in "int", "float", "round", "abs", "filesizeformat":
        for source in f"mark | {name}", f"[mark] | map('{name}') | list":
            with pytest.raises(RenderError, match=r"^mark: .* not plainly a number.*default=0"):
                evaluate(source, mark=value)
    defaults = "[m | int(default=0), m | int(-1), m | float(none), [m] | map('int', 2) | first]"
    assert evaluate(defaults, m=value) == [0, -1, None, 2]


@pytest.mark.parametrize(
    ("source", "value"),
    [
        ("'5' == 5 and 5.0 == ' 5' and '4' != 5 and 'n/a' != 5 and '' != 0", True),
        ("'007' == '7'", False),
        ("'TRUE' == true and 'no' == false and 'maybe' != true", True),
        ("'5' in [4, 5] and 5 in ['5'] and '5' in range(6) and 'b2' not in [1, 'a1']", True),
        ("3 < '10' <= 10 and '10' > '9' and 'b' > 'a' and '2024-05' > '2024'", True),
        ("price == '0.10' and price > '0.05'", True),
        ("['9', '10', '2'] | select('gt', 2) | list", ["9", "10"]),
        ("['9', '10', '2'] | sort", ["2", "9", "10"]),
        ("['b', '10', 'A', '9'] | sort", ["10", "9", "A", "b"]),
        ("[['a', '9'], ['A', '10']] | sort(true, attribute='0,1')", [["A", "10"], ["a", "9"]]),
        ("{'a': '10', 'b': '9'} | dictsort(by='value')", [["b", "9"], ["a", "10"]]),
        ("[['9', '10'] | max, ['9', '10'] | min, ['a', 'B'] | max]", ["10", "9", "B"]),
        ("[{'n': '9'}, {'n': 10}] | max(attribute='n')", {"n": 10}),
        ("['1', 2, '0.5'] | sum", 3.5),
        ("[[1], [2]] | sum(start=[])", [1, 2]),
        ("['-' * 3, 'a' + '1', '3' ~ '4', 7 % 4]", ["---", "a1", "34", 3]),
        ("'ff' | int(base=16)", 255),
        ("['2024-01-09' < '2024-01-10', 'ebb' < 'flood']", [True, True]),
    ],
)
def test_numbers_in_text_are_compared_as_numbers(source, value):
    assert evaluate(source, price=Decimal("0.1")) == value


@pytest.mark.parametrize(
    ("source", "remedy"),
    [
        ("'3' * 2", "| int"),
        ("2 * '3'", "| int"),
        ("'3' + '4'", "join texts with ~"),
        ("'3' % 2", "| int"),
        ("'**5**' != 5", "not plainly a number"),
        ("'**5**' not in [4, 5]", "not plainly a number"),
        ("'high' > 3", "not plainly a number"),
        ("'**9**' > '3'", "not plainly a number"),
        ("'n/a' >= '4'", "not plainly a number"),
        ("'10/10' > '3/10'", "not plainly a number"),
        ("['9', '**10**'] | max", "not plainly a number"),
        ("['9', 'ten'] | sum", "not plainly a number"),
        ("dict(a=7, b=3) | random", "| weighted"),
    ],
)
def test_what_could_mean_two_things_fails(source, remedy):
    with pytest.raises(RenderError, match=re.escape(remedy)):
        evaluate(source)


@pytest.mark.parametrize(
    ("values", "truth"),
    [
        (["no", " FALSE\n", "0", "0.0", "No.", "**No**", b"no", "", " ", None, math.nan, 0], False),
        (["**0**", "`0`", "_No_", "“No”", "No。"], False),
        (["yes", "1", "no way", "No, it is not.", "nope", "not", "0 errors", "*", [0]], True),
    ],
)
def test_text_that_says_no_is_false_in_a_condition(values, truth):
    sources = [
        *(
            "a",
            "not not a",
            "a and true",
            "a or false",
            "true and (a or a)",
            "true if a else false",
        ),
        *("(a and 1) if true else 0", "[a] | select", "[{'a': a}] | selectattr('a') | list"),
    ]
    for source in sources:
        condition = Condition(source, "here")
        assert [condition.evaluate(Row(a=value)) for value in values] == [truth] * len(values)


def test_a_method_is_no_condition():
    with pytest.raises(RenderError, match="items is a function"):
        Condition("qa.items", "here").evaluate(Row(qa={"item": []}))


def test_no_is_text_like_any_other_where_it_is_not_tested_by_a_condition():
    assert Condition("(a or 'yes') == 'no'", "here").evaluate(Row(a="no"))
    assert render("{{ a or '-' }} {% if a %}given{% endif %}", a="0") == "0 given"


@pytest.mark.parametrize("data", [PNG, b"GIF89a\x01\x00"])
@pytest.mark.parametrize(
    "source",
    [
        *("image", "image.bytes", "[image]", "image | tojson", "image.bytes | tojson"),
        *("image | string", "'a' ~ image.bytes", "'%s' % image.bytes", "'{}'.format(image)"),
        *("image.bytes | list", "image.values() | join", "image.bytes[:8]"),
    ],
)
def test_bytes_are_never_printed(source, data):
    with pytest.raises(RenderError, match="bytes that are not text"):
        render(f"{{{{ {source} }}}}", image={"bytes": data, "path": "a.png"})


def test_bytes_can_be_kept_and_measured_and_text_in_them_is_text():
    assert evaluate("[image, image | length]", image=PNG) == [PNG, 6]
    source = "{{ t }} {{ t | upper }} {{ [t] }} {{ t | tojson }} {{ t == 'é' }} {{ 'é' in t }}"
    assert render(source, t="é".encode()) == "é É ['é'] \"é\" True True"


def test_a_null_costs_only_its_row(project):
    project.input([{"score": score} for score in ("5", None, "**9**", "2")])
    summary = project.run(steps=[{"keep": "score | int >= 4"}])
    assert project.column("score") == ["5"] and summary["rows"]["failed"] == 2
    assert project.rejected()[0]["reason"].startswith("score: a value is null")
