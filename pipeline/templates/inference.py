"""Follows the schemas of columns through a template, and notes each use that cannot be meant."""

from __future__ import annotations

import difflib
from collections import Counter
from collections.abc import Mapping
from typing import Literal

from jinja2 import nodes

from pipeline.job.fields import switch
from pipeline.records.values import find_column
from pipeline.templates.compiled import Compiled, Expression
from pipeline.templates.schemas import Schema

# What a step takes an expression's value for.
Use = Literal["condition", "score"]
_Names = Mapping[str, Schema]

_UNKNOWN = Schema()
_NUMBER, _BOOLEAN = Schema.of({"type": "number"}), Schema.of({"type": "boolean"})
_NOUNS = {"string": "text", "number": "a number", "boolean": "true or false", "array": "a list"}
_CLASSES = {"object": dict, "array": list, "string": str, "number": float, "boolean": int}
_COMPARING_TESTS = {"eq", "equalto", "ne", "lt", "lessthan", "le", "gt", "greaterthan", "ge"}

# Filters, by what they make of a value.
_TO_NUMBER = {"int", "float", "round", "abs"}
_TO_COUNT = {"length", "count", "wordcount"}
_TO_ITEM = {"first", "last", "random", "min", "max"}
_BY_FIELD = {"selectattr", "rejectattr", "groupby"}
_TO_ITEMS = {"list", "sort", "reverse", "unique", "sample", "select", "reject"}
_TO_ITEMS |= {"selectattr", "rejectattr"}


def infer(compiled: Compiled, columns: _Names, use: Use | None = None) -> tuple[Schema, list[str]]:
    """The schema of its value, and its mistakes."""
    inference = _Inference(compiled.tree, columns)
    value = _UNKNOWN
    outputs = [node for output in compiled.tree.find_all(nodes.Output) for node in output.nodes]
    if isinstance(compiled, Expression) and len(outputs) == 1:
        value = inference.visit(outputs[0], {}, is_tested=use == "condition")
        if use == "score" or (use == "condition" and value.is_always_true):
            inference.expect("number" if use == "score" else "boolean", outputs[0], value)
    else:
        inference.visit(compiled.tree, {})
    return value, inference.mistakes


class _Inference:
    def __init__(self, tree: nodes.Template, columns: _Names) -> None:
        self.mistakes: list[str] = []
        self._columns = columns
        loops = {id(loop.target) for loop in tree.find_all(nodes.For)}
        self._assigned = Counter(
            name.name
            for name in tree.find_all(nodes.Name)
            if name.ctx != "load" and id(name) not in loops
        )

    def visit(self, node: nodes.Node, names: dict[str, Schema], is_tested: bool = False) -> Schema:
        """`names` are the template's own variables. `is_tested` is for a condition."""
        match node:
            case nodes.And() | nodes.Or():
                self.visit(node.left, names, is_tested)
                self.visit(node.right, names, is_tested)
                return _UNKNOWN
            case nodes.Not():
                self.visit(node.node, names, is_tested=True)
                return _BOOLEAN
        value = self._value(node, names)
        if is_tested and value.type == "string" and value.is_always_true:
            self.mistakes.append(f"{_source(node)} is text, so {_always_true(value.choices)}")
        return value

    def expect(self, wanted: str, node: nodes.Node, value: Schema) -> None:
        """Note an object or a list where a number or a boolean is `wanted`."""
        name = _source(node)
        if value.type == "object":
            fitting = [field for field in value.fields if value.field(field).type == wanted]
            options = " or ".join(f"{name}.{field}" for field in fitting[:3])
            advice = f"did you mean {options}?" if fitting else "name one of its fields"
            self.mistakes.append(f"{name} is an object; {advice}")
        elif value.type == "array":
            self.mistakes.append(f"{name} is a list; did you mean {name} | length?")

    def _value(self, node: nodes.Node, names: dict[str, Schema]) -> Schema:
        match node:
            case nodes.Name(name=name):
                if name in names or name in self._assigned:
                    return names.get(name, _UNKNOWN)
                return self._column(name)
            case nodes.Const(value=bool()):
                return _BOOLEAN
            case nodes.Const(value=int() | float()):
                return _NUMBER
            case (
                nodes.Getattr(node=nodes.Name(name="row"), attr=name)
                | nodes.Getitem(node=nodes.Name(name="row"), arg=nodes.Const(value=str(name)))
            ) if "row" not in names and "row" not in self._assigned:
                return self._column(name)
            case nodes.Getattr(attr=name) | nodes.Getitem(arg=nodes.Const(value=str(name))):
                return self._field(_source(node.node), self.visit(node.node, names), name)
            case nodes.Getitem():
                value, index = self.visit(node.node, names), self.visit(node.arg, names)
                is_slice = isinstance(node.arg, nodes.Slice) and value.type == "array"
                return value if is_slice else value.item if index.type == "number" else _UNKNOWN
            case nodes.Call(node=nodes.Getattr(node=owner, attr=method)):
                self._call(node, owner, method, names)
            case nodes.Filter(node=nodes.Expr() as subject):
                return self._filter(node, subject, names)
            case nodes.Compare():
                left = node.expr, self.visit(node.expr, names)
                for operand in node.ops:
                    right = operand.expr, self.visit(operand.expr, names)
                    self._compare(left, operand.op, right)
                    left = right
                return _BOOLEAN
            case nodes.Test(name=name, args=[other]) if name in _COMPARING_TESTS:
                left = node.node, self.visit(node.node, names)
                self._compare(left, "eq", (other, self.visit(other, names)))
                return _BOOLEAN
            case nodes.Neg():
                self.expect("number", node.node, self.visit(node.node, names))
                return _NUMBER
            case nodes.BinExpr():
                sides = [(side, self.visit(side, names)) for side in (node.left, node.right)]
                for side, value in sides:
                    if value.type == "object" and node.operator != "%":  # which formats text too
                        self.expect("number", side, value)
                return _NUMBER if all(v.type == "number" for _, v in sides) else _UNKNOWN
            case nodes.For():
                item = self.visit(node.iter, names).item
                inner = dict(names)
                if isinstance(node.target, nodes.Name):
                    is_rebound = node.target.name in self._assigned
                    inner[node.target.name] = _UNKNOWN if is_rebound else item
                for child in node.iter_child_nodes(only=("test", "body")):
                    self.visit(child, inner, is_tested=child is node.test)
                for child in node.else_:
                    self.visit(child, names)
            case nodes.Assign(target=nodes.Name(name=name)):
                value = self.visit(node.node, names)
                # Which of two assignments holds depends on the row.
                if self._assigned[name] == 1 and name not in names and name not in self._columns:
                    names[name] = value
            case _:
                test = node.test if isinstance(node, nodes.If | nodes.CondExpr) else None
                for child in node.iter_child_nodes():
                    self.visit(child, names, is_tested=child is test)
        return _UNKNOWN

    def _column(self, name: str) -> Schema:
        return self._columns.get(find_column(self._columns, name) or "", _UNKNOWN)

    def _field(self, owner: str, value: Schema, name: str) -> Schema:
        if value.type == "object" and name not in value.fields and value.is_closed:
            near = difflib.get_close_matches(name.lower(), value.fields, n=1)
            have = ", ".join(value.fields[:20])
            advice = f"did you mean {near[0]}?" if near else f"it has {have}"
            self.mistakes.append(f"{owner} has no field {name}; {advice}")
        elif value.type in _NOUNS and not hasattr(_CLASSES[value.type], name):
            self.mistakes.append(f"{owner} is {_NOUNS[value.type]}, so it has no field {name}")
        return value.field(name) if value.type == "object" else _UNKNOWN

    def _call(
        self, call: nodes.Call, owner: nodes.Expr, method: str, names: dict[str, Schema]
    ) -> None:
        value = self.visit(owner, names)
        for argument in call.iter_child_nodes(exclude=("node",)):
            self.visit(argument, names)
        match call.args:
            case [nodes.Const(value=str(name)), *_] if method == "get":
                self._field(_source(owner), value, name)

    def _filter(self, node: nodes.Filter, subject: nodes.Expr, names: dict[str, Schema]) -> Schema:
        value = picked = self.visit(subject, names)
        for argument in node.iter_child_nodes(exclude=("node",)):
            self.visit(argument, names)
        paths = [keyword.value for keyword in node.kwargs if keyword.key == "attribute"]
        for path in paths + (node.args[:1] if node.name in _BY_FIELD else []):
            picked = _UNKNOWN
            if isinstance(path, nodes.Const) and isinstance(path.value, str):
                for dotted in path.value.split(","):  # `sort` takes several
                    picked, owner = value.item, f"an item of {_source(subject)}"
                    for name in dotted.split("."):
                        is_index = name.isdigit()
                        picked = picked.item if is_index else self._field(owner, picked, name)
                        owner = name
        if node.name in _TO_NUMBER:
            self.expect("number", subject, value)
        if node.name in _TO_NUMBER | _TO_COUNT:
            return _NUMBER
        if node.name == "map" and paths:
            return picked.listed
        if node.name in _TO_ITEMS and value.type == "array":
            return value
        return value.item if node.name in _TO_ITEM else _UNKNOWN

    def _compare(
        self, left: tuple[nodes.Expr, Schema], operator: str, right: tuple[nodes.Expr, Schema]
    ) -> None:
        if operator in ("in", "notin"):
            if isinstance(left[0], nodes.Const) and right[1].type == "object":
                self._field(_source(right[0]), right[1], str(left[0].value))
            listed = right[0].value if isinstance(right[0], nodes.Const) else None
            if isinstance(listed, list | tuple) and {*map(type, listed)} <= {int, float}:
                self._compare(left, "eq", (right[0], _NUMBER))
            return
        for (node, value), (_, other) in (left, right), (right, left):
            name, is_ordered = _source(node), operator not in ("eq", "ne")
            if value.type == "string" and other.type == "number":
                self.mistakes.append(f"{name} is text; make it a number with | int or | float")
            elif value.type == "string" and other.type == "boolean":
                self.mistakes.append(f"{name} is text, so it is neither true nor false; use quotes")
            elif other.type in ("number", "boolean"):
                self.expect(other.type, node, value)
            elif value.type == "object" and is_ordered:
                self.expect("number", node, value)


def _always_true(choices: list[str]) -> str:
    if len(choices) < 2:
        return "every answer is true; compare it with the one that you want"
    no = next((each for each in choices if switch(each) is False or each == "0"), choices[-1])
    others = [each for each in choices if each != no] or choices
    yes = next((each for each in others if switch(each) is True), others[0])
    return f'"{no}" is true too; compare it with "{yes}"'


def _source(node: nodes.Node | None) -> str:
    """How a message names a value. Jinja keeps no source text for an expression."""
    match node:
        case nodes.Name():
            return node.name
        case nodes.Getattr():
            return f"{_source(node.node)}.{node.attr}"
        case nodes.Getitem(arg=nodes.Const(value=key)):
            return f"{_source(node.node)}[{key!r}]"
        case nodes.Getitem():
            return f"{_source(node.node)}[...]"
        case nodes.Filter():
            return f"({_source(node.node)} | {node.name})"
    return "the value"
