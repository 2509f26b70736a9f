import pytest

from pipeline.feedback.errors import JobError
from pipeline.templates import Template
from pipeline.templates.braces import check_braces

COLUMNS = ["town", "qa", "Ticket Text", "user.name", "größe", "answer", "a", "b", "n"]


@pytest.mark.parametrize(
    ("source", "meant"),
    [
        ("{town}", "town"),
        ("{ Town }", "town"),
        ("${town}", "town"),
        ("{town!r}", "town"),
        ("{town.upper()}", "town.upper()"),
        ("{n:.2f}", "n"),
        ("{town:>20}", "town"),
        ("{town | upper}", "town"),
        ("{qa.question}", "qa.question"),
        ("{qa[question][0]}", "qa.question[0]"),
        ("{row['town']}", "row['town']"),
        ("{ticket text}", 'row["Ticket Text"]'),
        ("{user.name}", 'row["user.name"]'),
        ("{größe}", "größe"),
        ('{"town": "{town}"}', "town"),
        (r"Town:\n{town}", "town"),
        ("file_{n}", "n"),
        ("{% raw %}{a}{% endraw %}{% if b %}{town}{% endif %}", "town"),
        ("{% for pair in qa %}{pair}{% endfor %}", "pair"),
    ],
)
def test_a_column_in_single_braces_is_refused(source, meant):
    with pytest.raises(JobError) as refusal:
        check_braces(Template(f"Read this.\n{source}", "here"), COLUMNS)
    assert f"write {{{{ {meant} }}}}" in str(refusal.value) and "line 2" in str(refusal.value)


@pytest.mark.parametrize(
    "source",
    [
        '{"town": "a"} {town: "a"} {answer: string} {n:5} {a, b} {} {other} {row}',
        r"\boxed{answer} \frac{a}{b} \sum_{a}^{n} 2^{n} x_{n}",
        "if (a) { b(); } else { return a; }",
        "{% raw %}{town}{% endraw %} {{ '{town}' }} {# {town} #} {{ '{' }}town}",
    ],
)
def test_other_braces_are_text(source):
    assert check_braces(Template(source, "here"), COLUMNS) is None
