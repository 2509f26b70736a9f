"""Rewrites a parsed template, so that all that prints, compares or calculates calls the sandbox.

Jinja compiles `~`, `<` and the like to Python's own operators, and has no hook for most of them.
"""

from __future__ import annotations

from collections.abc import Iterator

from jinja2 import nodes
from jinja2.visitor import NodeTransformer

# The filters that test each item for truth, with how many arguments they have if no test is named.
_SELECTING = {"select": 0, "reject": 0, "selectattr": 1, "rejectattr": 1}


class Rewriter(NodeTransformer):
    """Changes the tree that it visits. `visit_X` gives the node that replaces one of class X."""

    def generic_visit(self, node: nodes.Node, *_: object, **__: object) -> nodes.Node:
        columns = _columns(node) if isinstance(node, nodes.Expr) else []
        node = super().generic_visit(node)
        match node:
            case nodes.Filter():
                node.kwargs += columns  # type: ignore[arg-type]  # Jinja mistypes this field
            case nodes.Concat():
                return _call("_concatenate", [nodes.List(node.nodes)], columns)
            case nodes.Compare():
                operands = nodes.List([node.expr, *(each.expr for each in node.ops)])
                names = nodes.Const(tuple(each.op for each in node.ops))
                return _call("_compare", [operands, names], columns)
            case nodes.BinExpr() if not isinstance(node, nodes.And | nodes.Or):
                arguments = [node.left, nodes.Const(node.operator), node.right]
                return _call("_calculate", arguments, columns)
        return node

    def visit_Output(self, node: nodes.Output) -> nodes.Output:
        node.nodes = [self._printed(child) for child in node.nodes]
        return node

    def visit_Assign(self, node: nodes.Assign) -> nodes.Assign:
        """A variable can be used twice in the next one, so `[x, x]` could double without end."""
        self.generic_visit(node)
        if isinstance(node.node, nodes.List | nodes.Tuple | nodes.Dict):
            node.node = _call("_bounded", [node.node], [])
        return node

    def visit_FilterBlock(self, node: nodes.FilterBlock) -> nodes.FilterBlock:
        self.generic_visit(node)
        node.filter = _call("_print", [node.filter], [])
        return node

    def _printed(self, node: nodes.Expr) -> nodes.Expr:
        """Marks the author's text. What passes through a macro or a filter loses the mark."""
        match node:
            case nodes.TemplateData(data=text) | nodes.Const(value=str(text)):
                printed = _call("_literal", [nodes.Const(text)], [])
            case _:
                columns = _columns(node)
                printed = _call("_print", [self.visit(node)], columns)
        printed.lineno = node.lineno
        return printed


class ConditionRewriter(Rewriter):
    """Also has each test of truth take text that says no for false."""

    def visit_Not(self, node: nodes.Not) -> nodes.Not:
        self.generic_visit(node)
        node.node = tested(node.node)
        return node

    def visit_CondExpr(self, node: nodes.CondExpr) -> nodes.CondExpr:
        self.generic_visit(node)
        node.test = tested(node.test)
        return node

    def visit_Filter(self, node: nodes.Filter) -> nodes.Node:
        if _SELECTING.get(node.name) == len(node.args) and not node.dyn_args:
            node.args.append(nodes.Const("_is_true"))
        return self.generic_visit(node)


def tested(node: nodes.Expr) -> nodes.Expr:
    """The expression as true or false. An `or` elsewhere, as in `(a or b) == c`, gives a value."""
    match node:
        case nodes.And() | nodes.Or():
            node.left = tested(node.left)
            node.right = tested(node.right)
        case nodes.CondExpr():
            node.expr1 = tested(node.expr1)
            node.expr2 = node.expr2 and tested(node.expr2)
        case _:
            return _call("_is_true", [node], [])
    return node


def path_of(node: nodes.Node | None) -> str | None:
    """The text of a name with its fields, such as `qa.answers[0]`, or None for any other node."""
    match node:
        case nodes.Name():
            return node.name
        case nodes.Getattr() if owner := path_of(node.node):
            return f"{owner}.{node.attr}"
        case nodes.Getitem(arg=nodes.Const(value=key)) if owner := path_of(node.node):
            return f"{owner}[{key!r}]"
    return None


def _paths(node: nodes.Node) -> Iterator[str]:
    path = path_of(node)
    if path:
        yield path
        return
    for child in node.iter_child_nodes():
        if isinstance(node, nodes.Call) and child is node.node:  # a function, or a method
            yield from _paths(child.node) if isinstance(child, nodes.Getattr) else ()
        else:
            yield from _paths(child)


def _columns(node: nodes.Node) -> list[nodes.Keyword]:
    """The keyword that tells a filter which columns an error is about, if there are any."""
    names = " or ".join(dict.fromkeys(_paths(node)))
    return [nodes.Keyword("_columns", nodes.Const(names))] if names else []


def _call(name: str, arguments: list[nodes.Expr], keywords: list[nodes.Keyword]) -> nodes.Filter:
    return nodes.Filter(arguments[0], name, arguments[1:], keywords, None, None)
