"""YAML as people type it, read into plain values that remember their lines."""

from __future__ import annotations

import re
import warnings
from dataclasses import dataclass
from pathlib import Path

from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from pipeline.feedback.errors import JobError
from pipeline.records.values import Scalar, Value
from pipeline.system.encoding import encoding_of

Location = tuple[str | int, ...]  # the keys that lead to a value

MAX_BYTES = 1024**2
MAX_VALUES = 200_000  # this and the next count with aliases expanded
MAX_CHARACTERS = 16_000_000
MAX_DEPTH = 100

_CONSTANTS = {"": None, "~": None, "null": None, "true": True, "false": False}
_INTEGER = re.compile(r"[-+]?(0|[1-9](_?[0-9]){0,100})")  # 007 stays text
_FLOAT = re.compile(r"[-+]?((0|[1-9][0-9]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]{1,2})?")
_BRACKETS = re.compile(rf"(?:[\[{{]\s*){{{MAX_DEPTH + 1}}}")
_CURLY = re.compile("\u201c[^\u201d]*\u201d?|\u2018[^\u2019]*\u2019?")
_HASH_IN_TEXT = re.compile(r" #([#\d]|.*\{\{)")  # as in `item #3` and `end with #### N`
_QUOTE_TEMPLATE = 'a value that starts with {{ needs quotes around it: "{{ ... }}"'


@dataclass(frozen=True, slots=True)
class Origin:
    """Where a value was written and, for one without quotes, how."""

    origin: str
    typed: str | None = None


class Document:
    """One YAML text: its `value`, and the `places` of everything in it."""

    def __init__(self, text: str, name: str, *, numbered: bool = True) -> None:
        self.places: dict[Location, Origin] = {}
        self._name = name
        self._numbered = numbered
        self._text = text
        self._values = self._characters = 0
        deep = _BRACKETS.search(text)  # the scanner would take seconds to find that out
        if deep:
            line = text.count("\n", 0, deep.start())
            raise JobError(f"{self._origin(line)}: nested more than {MAX_DEPTH} deep")
        try:
            with warnings.catch_warnings(action="ignore"):  # of an anchor's name used twice
                node = YAML(typ="base", pure=True).compose(text)
        except RecursionError:
            raise JobError(f"{name}: nested more than {MAX_DEPTH} deep") from None
        except MarkedYAMLError as error:
            raise JobError(self._syntax_error(error)) from None
        except (YAMLError, ValueError, OverflowError, AssertionError) as error:
            raise JobError(f"{name}: not valid YAML: {str(error).splitlines()[0]}") from None
        self.value = None if node is None else self._build(node, (), node.start_mark.line)

    def _origin(self, line: int) -> str:
        return f"{self._name}:{line + 1}" if self._numbered else self._name

    def _build(self, node: Node, location: Location, line: int) -> Value:
        self._values += 1
        self._characters += len(node.value) if isinstance(node, ScalarNode) else 0
        if self._values > MAX_VALUES or self._characters > MAX_CHARACTERS:
            raise JobError(
                f"{self._origin(line)}: with any aliases expanded, the file is past the limit of "
                f"{MAX_VALUES:,} values or {MAX_CHARACTERS:,} characters"
            )
        if len(location) > MAX_DEPTH:
            raise JobError(f"{self._origin(line)}: nested more than {MAX_DEPTH} deep")
        if not str(node.tag).startswith("tag:yaml.org,2002:") or "python/" in str(node.tag):
            raise JobError(f"{self._origin(line)}: a value that starts with ! needs quotes")
        bare = isinstance(node, ScalarNode) and not node.style
        self.places[location] = Origin(self._origin(line), node.value if bare else None)
        if isinstance(node, SequenceNode):
            return [
                self._build(item, (*location, number), item.start_mark.line)
                for number, item in enumerate(node.value)
            ]
        if isinstance(node, MappingNode):
            return self._mapping(node, location)
        return self._bare(node) if bare else _joined(node.value)

    def _bare(self, node: Node) -> Scalar:
        """A value without quotes, unless YAML would read it otherwise than it was meant."""
        origin = self._origin(node.end_mark.line)
        if _CURLY.fullmatch(node.value):
            raise JobError(f'{origin}: curly quotes do not quote, so use " instead')
        if " " in node.value and _HASH_IN_TEXT.match(self._text, node.end_mark.index):
            raise JobError(
                f"{origin}: # would end this text. Put quotes around the text, "
                "or two spaces before a comment"
            )
        return scalar(node.value)

    def _mapping(self, node: MappingNode, location: Location) -> dict[str, Value]:
        merged: dict[str, Value] = {}
        own: dict[str, Value] = {}
        lines: dict[str, int] = {}
        for key, value in node.value:
            line = key.start_mark.line
            if not isinstance(key, ScalarNode):
                raise JobError(f"{self._origin(line)}: {_QUOTE_TEMPLATE}")
            if key.value in lines:
                first = f", first on line {lines[key.value] + 1}" if self._numbered else ""
                raise JobError(f"{self._origin(line)}: {key.value} is given twice{first}")
            lines[key.value] = line
            if key.value != "<<":
                own[key.value] = self._build(value, (*location, key.value), line)
                continue
            # One level deeper, so that a mapping merged into itself meets the depth limit.
            sources = self._build(value, (*location, "<<"), line)
            for source in sources if isinstance(sources, list) else [sources]:
                if not isinstance(source, dict):
                    raise JobError(f"{self._origin(line)}: << merges only mappings")
                merged = source | merged
        return merged | own

    def _syntax_error(self, error: MarkedYAMLError) -> str:
        marks = [mark for mark in (error.problem_mark, error.context_mark) if mark]
        line = marks[0].line if marks else 0
        lines = self._text.split("\n")
        text = "".join(lines[line : line + 1])
        problem = str(error.problem or error.context)
        if "\t" in text and ("\\t" in problem or text.lstrip(" ").startswith("\t")):
            problem = "YAML does not allow a tab here; indent with spaces"
        elif re.match(r"[\s-]*(\w+:\s+)?\{[{%]|.*[{,]\s*\w+:\s+\{[{%]", text):
            problem = _QUOTE_TEMPLATE
        elif text.startswith("```"):
            problem = "delete the code fence around the job"
        elif any("\xa0" in each for each in lines[max(line - 1, 0) : line + 1]):
            problem = "this line or the one above has a no-break space; type an ordinary one"
        elif "escape" in problem:
            problem = "a backslash inside double quotes starts an escape; use single quotes"
        elif re.search("[\u201c\u201d\u2018\u2019]", text):
            problem += '; curly quotes do not quote, so use " instead'
        elif "mapping values are not allowed" in problem:
            problem = "check the indentation, and put quotes around text that holds a colon"
        elif found := re.match(r"[\s-]*\w+:\s+(\*|\[.*\]\s*[^\s#])", text):
            problem = f"a value that starts with {found[1][0]} needs quotes around it"
        elif error.context and error.problem and error.context_mark:
            problem += f" ({error.context}, from line {error.context_mark.line + 1})"
        return f"{self._origin(line)}: not valid YAML: {problem}"


def scalar(text: str) -> Scalar:
    """YAML 1.2's core values, under which `no`, `7:00` and dates are text."""
    if text.lower() in _CONSTANTS:
        return _CONSTANTS[text.lower()]
    if _INTEGER.fullmatch(text):
        return int(text)
    return float(text) if _FLOAT.fullmatch(text) else text


def _joined(text: str) -> str:
    """Join the surrogate pairs in which JSON spells an emoji."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def read_text(path: Path, name: str) -> str:
    """A small file that a person saved, whatever its byte order mark and line ends."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise JobError(f"cannot read {name}: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise JobError(f"{name} is larger than the limit of {MAX_BYTES // 1024**2} MB")
    try:
        return re.sub(r"\r\n?", "\n", data.decode(encoding_of(data[:1024])))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise JobError(f"{name}:{line}: not UTF-8; save the file with that encoding") from None
