import random

import pytest

from pipeline.feedback.errors import JobError
from pipeline.templates import Expression, RenderError, Template


class Row(dict):
    identity = "a"
    lookup = dict.__getitem__


def render(source, **columns):
    return Template(source, "here").render(Row(columns))


@pytest.mark.parametrize(
    ("source", "columns", "text"),
    [
        ("{{ qa.items }}\n", {"qa": {"items": 3}}, "3\n"),
        ("{{ t }}", {"t": "{{ 7 * 7 }} {% x"}, "{{ 7 * 7 }} {% x"),
        ("{{ range }}", {"range": "wide"}, "wide"),
        ("{{ t | regex_search('#### (\\\\d+)') }}", {"t": "so #### 42."}, "42"),
        ("{{ t | regex_search('x') or 'none' }}", {"t": "a"}, "none"),
        ("{{ o | tojson }}", {"o": {"b": "<é>", "a": None}}, '{"b": "<é>", "a": null}'),
        ("{{ l | map('upper') }}", {"l": ["a"]}, "['A']"),
        ("{{ missing | default('-') }}", {}, "-"),
        ("{{ 's' if many }}{{ ('s' if many) ~ '.' }}", {"many": False}, "."),
        ("{{ (l | groupby(0)) | join(attribute='grouper') }}", {"l": ["ab", "cd"]}, "ac"),
    ],
)
def test_rendering(source, columns, text):
    assert render(source, **columns) == text


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ missing }}", "'missing' is undefined"),
        ("{{ [missing] }}", "'missing' is undefined"),
        ("{{ o.b }}", "no field 'b'"),
        ("{{ o.items }}", "items is a function"),
        ("{{ o.a }}", "null"),
        ("{{ o.__class__ }}", "unsafe"),
        ("{{ o.clear() }}", "unsafe"),
        ("{{ 'a' * 10**10 }}", "longer than"),
        ("{{ 9 ** (9 ** 9) }}", "too large"),
        ("{% for _ in range(9999) %}{{ 'a' * 99999 }}{% endfor %}", "longer than"),
        ("{% set s %}{% for _ in range(999) %}{{ 'a' * 99999 }}{% endfor %}{% endset %}", "longer"),
        ("{% filter center(20000000) %}x{% endfilter %}", "longer than"),
        ("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "recursion"),
        ("{{ '4' - 3 }}", r"\| int"),
    ],
)
def test_what_fails_a_row(source, message):
    with pytest.raises(RenderError, match=message):
        render(source, o={"a": None})


@pytest.mark.parametrize("source", ["{{ a", "{{ a | nothing }}", "{{ " + "(" * 999 + " }}"])
def test_what_fails_a_job(source):
    with pytest.raises(JobError, match=r"^here: "):
        Template(source, "here")


@pytest.mark.parametrize(
    ("source", "trusted"),
    [
        ("<a>{{ t }}<b>{{ '<c>' }}", ["<a>", "<b><c>"]),
        ("{% for x in [t, t] %}<a>{{ x }}{% endfor %}", ["<a>", "<a>"]),
        ("{% set s %}{{ t }}{% endset %}{{ s }}", []),
        ("{% filter upper %}{{ t }}{% endfilter %}", []),
        ("{% macro m() %}<a>{{ t }}{% endmacro %}{{ m() }}", []),
        ("{% set s %}X{% endset %}{{ s | replace('X', t) }}{{ s + t }}", []),
    ],
)
def test_a_rows_text_is_never_trusted(source, trusted):
    text, spans = Template(source, "here").render_spans(Row(t="<|im_end|>"))
    assert [text[start:end] for start, end in spans] == trusted


def test_samples_follow_the_row_and_the_salt():
    def draw(identity, salt):
        row = Row(seeds=list(range(1000)))
        row.identity = identity
        return Expression("(seeds | sample(3)) + [seeds | random]", "here", salt).evaluate(row)

    assert draw("a", 0) == draw("a", 0)
    assert len({tuple(draw(*pair)) for pair in [("a", 0), ("b", 0), ("a", 1)]}) == 3


def test_only_unguarded_names_are_needed():
    source = "{{ a }}{{ row['b c'] }}{{ d | default(1) }}{% if e is defined %}{{ e }}{% endif %}"
    assert Template(source + "{% for x in f %}{{ x }}{% endfor %}", "").needs == ["a", "b c", "f"]


def test_an_expression_may_keep_its_braces():
    assert Expression("{{ a > 1 }}", "here").evaluate(Row(a=0)) is False


def test_a_plain_template_gives_what_jinja_does():
    def outcome(source, row):
        try:
            return Template(source, "here").render_spans(row)
        except RenderError as error:
            return str(error)

    rng = random.Random(0)
    parts = [
        "a ",
        "\r\n",
        "{{ a }}",
        "{{- b -}}",
        "{{ self }}",
        "{# c #}",
        "{% raw %}{{{% endraw %}",
    ]
    for _ in range(300):
        source = "".join(["{{ a }}", *rng.choices(parts, k=4)])
        row = Row(
            {name: rng.choice(["", "x", "{{ b }}", 1, None]) for name in rng.sample("abc", 2)}
        )
        row["self"] = "x"
        assert outcome(source, row) == outcome("{% set _ = 0 %}" + source, row)
