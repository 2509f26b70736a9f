"""Templates and expressions, compiled once and evaluated for each row."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import Protocol, cast

from jinja2 import TemplateSyntaxError, meta, nodes
from jinja2.runtime import Context

from pipeline.feedback.errors import JobError
from pipeline.records.values import Value
from pipeline.system.time_limit import time_limited
from pipeline.templates.reading import is_true
from pipeline.templates.sandbox import Literal, Rendering, Sandbox, check_length, settled

Spans = list[tuple[int, int]]

_SANDBOX = Sandbox()
_TEXTS = frozenset({str, Literal})
_WRAPPED = re.compile(r"\s*\{\{-?((?:(?!\{\{).)*?)-?\}\}\s*", re.DOTALL)


class RenderError(Exception):
    """A template could not be evaluated for one row."""


class Scope(Protocol):
    """What a template can see."""

    @property
    def identity(self) -> object:
        """What seeds `sample` and `random`."""

    def lookup(self, name: str) -> Value:
        """Raises KeyError."""


class Compiled:
    """`where` begins a message about the source. `salt` sets its randomness apart."""

    def __init__(self, tree: nodes.Template, where: str, salt: object) -> None:
        self.tree, self.where, self._salt = tree, where, salt
        self._names = list(dict.fromkeys(name.name for name in tree.find_all(nodes.Name)))
        bound = set(self._names) - meta.find_undeclared_variables(tree)
        self.reads = [name for name in _reads(tree, guarded=True) if name not in bound]
        self.needs = [name for name in _reads(tree, guarded=False) if name not in bound]

    def _variables(self, scope: Scope) -> dict[str, object]:
        rendering = Rendering((self._salt, scope.identity))
        variables = {**_SANDBOX.globals, "_rendering": rendering}
        for name in self._names:
            try:  # noqa: SIM105
                variables[name] = scope.lookup(name)
            except KeyError:
                pass
        return variables

    def _failure(self, error: Exception) -> RenderError:
        message = str(error).replace("'dict object' has no attribute", "there is no field")
        if isinstance(error, TypeError) and re.search("'str' and '(int|float)'", message):
            message += "; make the text a number with | int or | float"
        return RenderError(message or type(error).__name__)


class Template(Compiled):
    """Text with `{{ }}` in it."""

    def __init__(self, source: str, where: str, salt: object = None) -> None:
        try:
            tree = _SANDBOX.parse(source)
            super().__init__(tree, where, salt)
            self._parts = _plain_parts(tree, self.reads)
            for output in list(tree.find_all(nodes.Output)):
                output.nodes = [_tagged(node) for node in output.nodes]
            tree.set_environment(_SANDBOX)
            self._template = _SANDBOX.from_string(tree)
        except (TemplateSyntaxError, RecursionError, SyntaxError) as error:
            raise _syntax_error(where, error) from None
        self._constant: tuple[str, Spans] | None = None
        if "{" not in source:  # as most system prompts are
            self._constant = source, [(0, len(source))] if source else []

    def render(self, scope: Scope) -> str:
        return self.render_spans(scope)[0]

    @time_limited
    def render_spans(self, scope: Scope) -> tuple[str, Spans]:
        """The text, and the ranges of it that are the template's own words."""
        if self._constant:
            return self._constant
        spans: Spans = []
        chunks, end = [], 0
        try:
            for chunk in self._chunks(scope):
                start, end = end, end + len(chunk)
                check_length(end)
                chunks.append(chunk)
                if type(chunk) is Literal:
                    spans.append(
                        (spans.pop()[0] if spans and spans[-1][1] == start else start, end)
                    )
        except Exception as error:
            raise self._failure(error) from None
        return "".join(chunks), spans

    def evaluate(self, scope: Scope) -> str:
        return self.render(scope)

    def _chunks(self, scope: Scope) -> Iterable[str]:
        """Most templates only put texts into their words, which is quicker without Jinja."""
        if self._parts is not None:
            try:
                found = [p if type(p) is Literal else scope.lookup(p) for p in self._parts]
                if _TEXTS.issuperset(map(type, found)):
                    return cast("list[str]", found)
            except KeyError:
                pass
        context = Context(_SANDBOX, self._variables(scope), None, self._template.blocks)
        return self._template.root_render_func(context)


class Expression(Compiled):
    """What goes between `{{` and `}}`, written with or without them."""

    def __init__(self, source: str, where: str, salt: object = None) -> None:
        self.source = (wrapped[1] if (wrapped := _WRAPPED.fullmatch(source)) else source).strip()
        try:
            self._expression = _SANDBOX.compile_expression(self.source, undefined_to_none=False)
            super().__init__(_SANDBOX.parse(f"{{{{ {self.source} }}}}"), where, salt)
        except (TemplateSyntaxError, RecursionError, SyntaxError) as error:
            raise _syntax_error(where, error) from None

    @time_limited
    def evaluate(self, scope: Scope) -> Value:
        try:
            return settled(self._expression(self._variables(scope)))
        except Exception as error:
            raise self._failure(error) from None


class Condition(Expression):
    """The expression of a `keep`, `when` or `while`, in which text that says no is false."""

    def evaluate(self, scope: Scope) -> bool:
        return is_true(super().evaluate(scope))


def expression_or_template(source: str, where: str, salt: object = None) -> Expression | Template:
    """For keys where text is as good a value as any, such as `by: "{{ a }}/{{ b }}"`."""
    try:
        return Expression(source, where, salt)
    except JobError:
        if "{{" not in source and "{%" not in source:
            raise
    return Template(source, where, salt)


def _syntax_error(where: str, error: Exception) -> JobError:
    if not isinstance(error, TemplateSyntaxError):
        return JobError(f"{where}: the template is nested too deeply")
    line = f" (line {error.lineno} of the template)" if error.lineno > 1 else ""
    return JobError(f"{where}: {error.message}{line}")


def _plain_parts(tree: nodes.Template, columns: list[str]) -> list[str] | None:
    """The template's words and the names between them, if that is all that it has."""
    parts: list[str] = []
    for statement in tree.body:
        for node in statement.nodes if isinstance(statement, nodes.Output) else [statement]:
            if isinstance(node, nodes.TemplateData):
                parts.append(Literal(node.data))
            elif isinstance(node, nodes.Name) and node.name in columns:
                parts.append(node.name)
            else:
                return None
    return parts


def _tagged(node: nodes.Expr) -> nodes.Expr:
    """Mark the author's text. What passes through a macro or a filter loses the mark."""
    if isinstance(node, nodes.TemplateData):
        node = nodes.Const(node.data, lineno=node.lineno)
    if isinstance(node, nodes.Const) and isinstance(node.value, str):
        return nodes.Filter(node, "_literal", [], [], None, None, lineno=node.lineno)
    return node


def _reads(node: nodes.Node, guarded: bool) -> Iterator[str]:
    """The columns read, in order. Without `guarded`, only those that every row needs."""
    children: Iterable[nodes.Node] = node.iter_child_nodes()
    match node:
        case nodes.Getitem(node=nodes.Name(name="row"), arg=nodes.Const(value=str(column))):
            yield column
            return
        case nodes.Name(ctx="load"):
            yield node.name
        case _ if guarded:
            pass
        case nodes.Filter(name="default" | "d") | nodes.Test(name="defined" | "undefined"):
            return
        case nodes.If() | nodes.CondExpr():
            children = [node.test]
        case nodes.And() | nodes.Or():
            children = [node.left]
    for child in children:
        yield from _reads(child, guarded)
