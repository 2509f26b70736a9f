"""Sandboxed Jinja over a row's columns. A row's own text is never rendered."""

from pipeline.templates.compiled import (
    Compiled,
    Expression,
    RenderError,
    Template,
    expression_or_template,
)

__all__ = ["Compiled", "Expression", "RenderError", "Template", "expression_or_template"]
