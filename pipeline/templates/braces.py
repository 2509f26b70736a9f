"""Finds a column in single braces, as Python's `format` takes it, which Jinja prints as it is."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator

from jinja2 import nodes

from pipeline.records.values import find_column
from pipeline.templates.compiled import SANDBOX, Template

_PLACEHOLDER = re.compile(
    r"""
    (?P<latex>  # matched only to be passed over
        \\[a-zA-Z]{2,} (?: [_^]? \{[^{}]*\} )+  # \boxed{answer}, \frac{a}{b}, \sum_{i}
        | (?: \^ | \b[a-zA-Z]_ ) \{[^{}]*\}  # 2^{n}, x_{i}
    )
    | \$? \{
        (?P<name> [^{}\[\]\n.!:|]++ )
        (?P<fields> (?: \.\w+ (?:\([^(){}\n]*\))? | \[[^{}\]\n]*\] )* ) [ ]*
        (?: ![rsa] )?
        # A format or a filter, but not the value in `{score: 5}`.
        (?: : (?: .?[<>^]\d+ | \d*,?\.\d+[efg%]? | \d*,?[ds] | , ) | \|[ ]*\w[^{}\n]*+ )?
    [ ]* \}
    """,
    re.VERBOSE,
)


def check_braces(template: Template, columns: Collection[str]) -> None:
    """Refuse a template that has one of these columns in single braces. Raises `JobError`."""
    own = [name.name for name in template.tree.find_all(nodes.Name) if name.ctx != "load"]
    known = {*columns, *own}
    for line, text in _own_words(template):
        for found in _PLACEHOLDER.finditer(text):
            meant = None if found["latex"] else _expression(found["name"], found["fields"], known)
            if meant:
                raise template.refusal(
                    f"{found[0]} has single braces, so it would be the same text in every row. "
                    f"For the column, write {{{{ {meant} }}}}. "
                    f"For the text itself, write {{% raw %}}{found[0]}{{% endraw %}}",
                    line + text.count("\n", 0, found.start()),
                )


def _own_words(template: Template) -> Iterator[tuple[int, str]]:
    """The text between its tags, but for raw blocks, with the line on which each part begins."""
    is_raw = False
    for line, kind, text in SANDBOX.lex(template.source):
        if kind in ("raw_begin", "raw_end"):
            is_raw = kind == "raw_begin"
        elif kind == "data" and not is_raw:
            yield line, text


def _expression(name: str, fields: str, columns: Collection[str]) -> str | None:
    """How Jinja would read what the braces hold, if that is a column."""
    name = name.strip()
    fields = re.sub(r"\[([^\W\d]\w*)\]", r".\1", fields)  # `format` takes a key with no quotes
    if name in ("row", "_meta") and fields:
        return name + fields
    # A column such as "user.name" looks like a name with a field.
    for column, rest in (name, fields), (name + fields, ""):
        found = find_column(columns, column)
        if found:
            return (found if found.isidentifier() else f'row["{found}"]') + rest
    return None
