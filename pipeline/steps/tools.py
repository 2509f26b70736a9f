"""A step's `tools`: functions, definitions, files and expressions, as one set for each row."""

from __future__ import annotations

import difflib
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from pipeline import inputs
from pipeline.feedback.errors import JobError
from pipeline.job.document import Document, read_text
from pipeline.job.job import Location
from pipeline.job.steps import REFERENCE, TOOL_CHOICES, GenerateSpec, ToolEntry
from pipeline.records import Constraint
from pipeline.records.calls import Code
from pipeline.records.messages import function_of, name_of, parameters_of
from pipeline.records.values import Columns, Value, to_json
from pipeline.steps import constraints
from pipeline.steps.base import Failed, Step, brief
from pipeline.steps.item import View
from pipeline.steps.prompts import Prompt
from pipeline.templates import Expression

_NAME = re.compile(r"[\w.-]+")


class Tool(NamedTuple):
    definition: Columns  # in OpenAI's shape
    code: Code | None = None  # unless it is only defined

    @property
    def name(self) -> str:
        return name_of(self.definition)


class Toolset(NamedTuple):
    """What the model is offered in one conversation."""

    tools: dict[str, Tool]
    choice: str  # for its first turn

    @property
    def definitions(self) -> list[Columns]:
        return [tool.definition for tool in self.tools.values()]


class ToolSource:
    def __init__(self, step: Step, spec: GenerateSpec) -> None:
        self._step = step
        self._spec = spec
        self._parts: list[Tool | Expression] = []
        entries = spec.tools or []
        for number, entry in enumerate(entries):
            keys: Location = ("tools", number) if len(entries) > 1 else ("tools",)
            with _blaming(step.where(*keys)):
                self._parts += self._compile(entry, keys)
        fixed = [part for part in self._parts if isinstance(part, Tool)]
        with _blaming(step.where("tools")):
            tools = _by_name(fixed)
        if fixed and fixed == self._parts:
            with _blaming(step.where("tool_choice")):
                _check_choice(spec.tool_choice, tools)
        # With this, a model that cannot call tools is refused before any row is sent.
        origin = step.where("tools" if spec.tools else "tool_choice")
        self.constraint = Constraint.of_tools([t.definition for t in fixed], "auto", origin)

    def of(self, scope: View, prompt: Prompt) -> Toolset | None:
        """None if this row has no tools."""
        choice = self._spec.tool_choice
        if prompt.row_request and "tool_choice" not in self._spec.model_fields_set:
            choice = prompt.row_request.tool_choice or choice
        try:
            tools = _by_name(self._tools(scope) if self._parts else _defined(prompt.tools))
            _check_choice(choice, tools)
        except ValueError as error:
            raise Failed(f"this row's tools are wrong: {error}") from None
        return Toolset(tools, choice) if tools else None

    def _tools(self, scope: View) -> Iterator[Tool]:
        """A row can only define tools. It never names code to run."""
        for part in self._parts:
            if isinstance(part, Tool):
                yield part
            else:
                value = part.evaluate(scope)
                is_padded = self._step.context.is_padded(scope.item, part.reads)
                yield from _defined(inputs.without_nulls(value) if is_padded else value)

    def _compile(self, entry: ToolEntry, keys: Location) -> Iterable[Tool | Expression]:
        step = self._step
        if isinstance(entry, Path):
            return _defined(_read(entry))
        if isinstance(entry, dict):
            return _defined(entry)
        if not REFERENCE.fullmatch(entry):
            return [step.expression(entry, *keys)]
        code, found = step.load(entry, self._spec, *keys, is_tool=True)
        if "definition" not in found:
            raise ValueError(f"{entry} {found.get('fault', 'is not a function')}")
        return [_checked(found["definition"])._replace(code=code)]


@contextmanager
def _blaming(where: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise JobError(f"{where}: {error}") from None


def _read(file: Path) -> Value:
    try:
        if file.suffix.lower() == ".jsonl":
            return inputs.read_table(file, inputs.Guesses())
        return Document(read_text(file, str(file)), str(file)).value
    except JobError as error:
        raise ValueError(str(error)) from None


def _defined(value: Value) -> list[Tool]:
    """One definition or a list of them, perhaps as the JSON text that a CSV cell holds."""
    given = inputs.parsed(value) or []
    return [_checked(each) for each in (given if isinstance(given, list) else [given])]


def _checked(given: object) -> Tool:
    """Raises ValueError."""
    given = inputs.parsed(given)
    tools = inputs.as_tools([given]) if isinstance(given, dict) else None
    function = function_of(tools[0]) if tools else {}
    if not isinstance(name := function.get("name"), str):
        raise ValueError(f"expected a definition with a name and parameters, not {brief(given)}")
    if not _NAME.fullmatch(name) or name in TOOL_CHOICES:
        raise ValueError(f"a tool cannot be named {brief(name)}")
    function.pop("type", None)  # the Responses API has it here
    if "input_schema" in function:  # Anthropic's name for it
        function["parameters"] = function.pop("input_schema")
    definition: Columns = {"type": "function", "function": function}
    try:
        schema = constraints.of_schema(to_json(parameters_of(definition))).schema
    except ValueError as error:
        raise ValueError(f"the parameters of {name}: {error}") from None
    if schema.get("type", "object") != "object":
        raise ValueError(f"the parameters of {name} must be of type object")
    return Tool(definition)


def _by_name(tools: Iterable[Tool]) -> dict[str, Tool]:
    named: dict[str, Tool] = {}
    for tool in tools:
        if named.setdefault(tool.name, tool) is not tool:
            raise ValueError(f"two tools are named {tool.name}")
    return named


def _check_choice(choice: str, tools: dict[str, Tool]) -> None:
    if choice == "required" and not tools:
        raise ValueError("a call is required, and there are no tools")
    if choice not in (known := [*TOOL_CHOICES, *tools]):
        near = difflib.get_close_matches(choice, known, n=1)
        advice = f"did you mean {near[0]}?" if near else f"give one of {', '.join(known[:20])}"
        raise ValueError(f"no tool is named {json.dumps(choice)}; {advice}")
