"""Sandboxed Jinja over a row's columns. A row's own text is never rendered."""

from pipeline.templates.compiled import (
    Compiled,
    Condition,
    Expression,
    RenderError,
    Template,
    expression_or_template,
)
from pipeline.templates.reading import as_number

__all__ = [
    "Compiled",
    "Condition",
    "Expression",
    "RenderError",
    "Template",
    "as_number",
    "expression_or_template",
]
