"""The steps of a job, as they are written."""

from __future__ import annotations

import os
import re
from itertools import chain, count
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BeforeValidator,
    Discriminator,
    Field,
    JsonValue,
    PlainValidator,
    Tag,
    ValidationInfo,
    model_validator,
)

from pipeline.job.fields import (
    Count,
    Fraction,
    Name,
    Natural,
    Section,
    Text,
    Timeout,
    listed,
    locate,
    reference,
)
from pipeline.job.generation import EmbedderOrName, ModelOrName, SamplingSpec, Thinking
from pipeline.job.input import Input
from pipeline.job.output import Messages
from pipeline.job.template_files import FilledTemplateText, TemplateText

EXCLUSIVE_KEYS = (
    ("prompt", "messages", "turns"),
    ("schema_", "regex", "choices", "grammar", "likelihood"),
    ("turns", "likelihood"),
    ("tools", "likelihood"),
)
TOOL_CHOICES = ("auto", "required", "none")
REFERENCE = re.compile(r"[\w./-]+:[\w.]+")
MAX_CONCURRENCY = 256
MAX_ROUNDS = 1000
MAX_NGRAM = 100
TOOL_ROUNDS = 5
_TOOL_FILE = re.compile(r"[^\n{|(]+\.(jsonl?|ya?ml)", re.IGNORECASE)
_RULE = re.compile(r"::=|^\s*[?!]?(start\s*:|\w+\s*:\s)", re.MULTILINE)  # of EBNF or of Lark


def _schema(value: object, info: ValidationInfo) -> dict[str, Any] | Path | str:
    """An inline schema, a file, or text: `module:Class`, JSON, or an expression."""
    value = reference(value)
    if isinstance(value, dict | Path):
        return value if isinstance(value, dict) else locate(value, info)
    if not isinstance(value, str):
        raise ValueError("expected a JSON Schema, a file, module:Class, or a column")
    if value.lstrip().startswith("{") or REFERENCE.fullmatch(value):
        return value
    path = locate(value, info)
    return value if value.isidentifier() and not os.path.isfile(path) else path  # noqa: PTH113


def _grammar(value: object, info: ValidationInfo) -> Path | str:
    if not isinstance(value, str | Path):
        raise ValueError("expected a grammar in EBNF or Lark, or a file that holds one")
    return value if isinstance(value, str) and _RULE.search(value) else locate(value, info)


def _function(value: object) -> str:
    if not isinstance(value := reference(value), str) or not REFERENCE.fullmatch(value):
        raise ValueError(f"expected module:function, not {value}")
    return value


def _tool(value: object, info: ValidationInfo) -> ToolEntry:
    """A definition, a file of them, or text: `module:function` or an expression."""
    value = reference(value)
    if not isinstance(value, dict | Path | str) or not value:
        raise ValueError("expected module:function, a definition, a file of them, or a column")
    is_file = isinstance(value, str) and _TOOL_FILE.fullmatch(value) and not is_reference(value)
    return locate(str(value), info) if is_file or isinstance(value, Path) else value


def is_reference(value: object) -> bool:
    """Whether a key's value, or any in its list, names the user's code."""
    return any(isinstance(each, str) and REFERENCE.fullmatch(each) for each in listed(value))


ToolEntry = dict[str, Any] | Path | str
_WrittenTool = dict[str, Any] | str
Tools = Annotated[
    list[Annotated[ToolEntry, PlainValidator(_tool, json_schema_input_type=_WrittenTool)]],
    Field(min_length=1),
    BeforeValidator(listed, json_schema_input_type=_WrittenTool | list[_WrittenTool]),
]
Schema = Annotated[
    dict[str, Any] | Path | str,
    PlainValidator(_schema, json_schema_input_type=dict[str, Any] | str),
]
Grammar = Annotated[Path | str, PlainValidator(_grammar, json_schema_input_type=str)]


class Conditional(Section):
    when: Text | None = None
    """An expression. For a row where it is false, the step changes nothing."""


class Graded(Conditional):
    gold: Text | None = None
    """An expression for the right value, against which the step is measured."""


class CallsCode(Section):
    """The keys of a step that calls the user's own code. They change no result."""

    timeout: Timeout | None = None
    """How long one call may take, such as 30s, or false."""
    concurrency: Annotated[Count, Field(le=MAX_CONCURRENCY)] = 1
    """Calls at once."""


class Generating(CallsCode, Graded):
    """The keys of a generating step, which a job of one step has at its top level."""

    name: Name = "response"
    """The column that holds the answer."""
    system: TemplateText | None = None
    """A template, or a .md, .txt, .jinja or .j2 file that holds one."""
    prompt: TemplateText | None = None
    """A template for the user's message, or a file that holds one."""
    messages: Messages | None = None
    """Templated messages, or an expression that gives a list."""
    turns: Annotated[list[TemplateText], Field(min_length=1)] | Text | Simulation | None = None
    """The user's messages: templates, an expression that gives a list, or a simulated user."""
    regenerate: bool = False
    """Whether a last answer is written anew. By default a row's is, and the job's is continued."""
    tools: Tools | None = None
    """Functions as `module:function`, or OpenAI definitions: inline, in a file, or a column."""
    tool_choice: Text = "auto"
    """For the first turn: auto, required, none, or a tool's name."""
    tool_rounds: Annotated[Count, Field(le=MAX_ROUNDS)] = TOOL_ROUNDS
    """How often the model may call tools before it answers a message."""
    schema_: Schema | None = Field(default=None, alias="schema")
    """A JSON Schema: inline, a file, a pydantic `module:Class`, or a column."""
    regex: Text | None = None
    choices: Annotated[list[Text], Field(min_length=1)] | Text | None = None
    """The allowed answers, or an expression that gives them."""
    grammar: Grammar | None = None
    """EBNF or Lark, inline or in a file."""
    probabilities: bool = False
    """Score every one of the choices, and answer with the likeliest."""
    likelihood: FilledTemplateText | None = None
    """A template for a text to score as the answer, instead of writing one."""
    sampling: SamplingSpec = Field(default_factory=SamplingSpec)
    thinking: bool | Thinking | None = None
    retries: Annotated[Natural, Field(le=100)] = 2
    """Further attempts at an answer that is empty, invalid or loops."""
    model: ModelOrName | None = None

    @model_validator(mode="after")
    def _check_exclusive(self) -> Self:
        for keys in EXCLUSIVE_KEYS:
            given = [key.rstrip("_") for key in keys if getattr(self, key) is not None]
            if len(given) > 1:
                raise ValueError(f"give only one of {' and '.join(given)}")
        has_code = is_reference(self.schema_) or is_reference(self.tools)
        if not has_code and (self.timeout or self.concurrency > 1):
            raise ValueError(
                "timeout and concurrency go with your own code: a python step, tools, or a schema "
                "that is a pydantic class. For the model, see max_tokens and run.batch_size"
            )
        if self.tool_rounds != TOOL_ROUNDS and not self.tools:
            raise ValueError("tool_rounds needs tools: the functions to call")
        return self

    @model_validator(mode="after")
    def _check_scoring(self) -> Self:
        if self.probabilities and self.choices is None:
            raise ValueError("probabilities needs choices: the answers to score")
        if self.probabilities and self.turns is not None:
            raise ValueError(
                "probabilities scores one answer, so give prompt or messages, not turns"
            )
        if self.uses_tools and (self.probabilities or self.likelihood):
            raise ValueError("probabilities and likelihood score an answer, so they call no tools")
        if self.likelihood and not self.has_prompt and (self.system is not None or self.thinking):
            raise ValueError(
                "without prompt or messages, likelihood scores its text alone, "
                "so it takes no system or thinking"
            )
        return self

    @property
    def uses_tools(self) -> bool:
        """Whether calls are enforced. Otherwise calls to a row's own tools are only checked."""
        return bool(self.tools) or self.tool_choice not in ("auto", "none")

    @property
    def has_prompt(self) -> bool:
        return any(each is not None for each in (self.prompt, self.messages, self.turns))


class GenerateSpec(Generating):
    """Adds the model's answer as a column."""

    kind: ClassVar[str] = "generate"


class Simulation(Section):
    """A conversation whose user is a model too."""

    count: Annotated[Count, Field(le=1000)]
    user: GenerateSpec
    """The step that writes each user message. It sees `history`."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.user.turns is not None or self.user.sampling.n > 1:
            raise ValueError("a simulated user writes one message, so it has no turns or n")
        if self.user.probabilities or self.user.likelihood:
            raise ValueError("a simulated user writes, so it has no probabilities or likelihood")
        if self.user.uses_tools:
            raise ValueError("tools belong to the step, not to its simulated user")
        if self.user.when or self.user.gold:
            raise ValueError("when and gold belong to the step, not to its simulated user")
        return self


Generating.model_rebuild()  # now that Simulation exists, so that `Job` inherits whole fields


class KeepSpec(Conditional):
    """Filters rows."""

    kind: ClassVar[str] = "keep"
    keep: Text
    """An expression that is true for the rows to keep."""
    name: Name | None = None


class References(Input):
    """The texts that rows must not repeat, such as a test set."""

    text: Text
    """A template for the text of each of its rows."""


class DedupSpec(Conditional):
    """Keeps the first of each set of duplicates, in input order."""

    kind: ClassVar[str] = "dedup"
    dedup: Text
    """A template for the text to compare."""
    similarity: Annotated[Fraction, Field(gt=0)] | None = None
    """Also drop texts at least this alike."""
    embedding: EmbedderOrName | None = None
    """A sentence-transformers model, which makes `similarity` a cosine."""
    ngram: Annotated[Count, Field(le=MAX_NGRAM)] | None = None
    """Drop texts that share a run of this many words."""
    against: References | None = None
    """Compare each row with this input, instead of with earlier rows."""
    name: Name | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.ngram and (self.similarity or self.embedding):
            other = "embedding" if self.embedding else "similarity"
            raise ValueError(f"give only one of ngram and {other}; for both, write two steps")
        if self.embedding and not self.similarity:
            raise ValueError(
                "embedding needs similarity, since each model has its own scale. Try 0.9, and "
                "read the pairs on each side of it in the report"
            )
        return self


class SetSpec(Graded):
    """Adds a column from an expression."""

    kind: ClassVar[str] = "set"
    set: Text
    name: Name


class AsksModel(Section):
    """The defaults for what a function asks."""

    model: ModelOrName | None = None
    sampling: SamplingSpec = Field(default_factory=SamplingSpec)


class PythonSpec(AsksModel, CallsCode, Graded):
    """Adds the result of a function, which is called with the row as a dict."""

    kind: ClassVar[str] = "python"
    python: Annotated[str, PlainValidator(_function, json_schema_input_type=str)]
    """module:function"""
    name: Name
    with_: dict[str, JsonValue] = Field(default={}, alias="with")
    """The function's keyword arguments."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.sampling.n > 1:
            raise ValueError("a python step has no n; yield a list of Asks for several answers")
        return self


class ExplodeSpec(Conditional):
    """Makes one row for each item of a list."""

    kind: ClassVar[str] = "explode"
    explode: Text
    name: Name


class ChunkSpec(Conditional):
    """Makes one row for each piece of a text."""

    kind: ClassVar[str] = "chunk"
    chunk: Text
    name: Name
    size: Count = 2000
    """The most characters, or tokens, in a piece."""
    overlap: Natural = 0
    unit: Literal["characters", "tokens"] = "characters"
    """What size and overlap count."""
    model: ModelOrName | None = None
    """Whose tokens are counted. By default, the job's model."""
    sections: bool = True
    """Prefer to cut before a Markdown heading. Turn it off for code, where # starts a comment."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.overlap >= self.size:
            raise ValueError("overlap must be less than size")
        if self.model and self.unit != "tokens":
            raise ValueError("model goes with unit: tokens")
        return self


class BestSpec(Conditional):
    """Keeps the top row of each group."""

    kind: ClassVar[str] = "best"
    best: Text
    """An expression for the score."""
    by: Text | None = None
    """An expression that names the group. By default, the samples of the latest n."""
    top: Count | None = None
    """Keep this many of each group."""
    name: Name | None = None


class VoteSpec(Graded):
    """Keeps a group's first row with the commonest value."""

    kind: ClassVar[str] = "vote"
    vote: Text
    """An expression for a row's vote."""
    by: Text | None = None
    """An expression that names the group. By default, the rows of the latest split."""
    name: Name | None = None
    """The column for the winner's share of its group."""


class CollectSpec(Section):
    """Makes one row of a group again, with a list of its values."""

    kind: ClassVar[str] = "collect"
    collect: Text
    """An expression for a row's value."""
    by: Text | None = None
    """An expression that names the group. By default, the rows of the latest split."""
    name: Name


class CapSpec(Conditional):
    """Keeps the first rows of each value, in input order."""

    kind: ClassVar[str] = "cap"
    cap: Count
    by: Text
    """An expression for the value."""
    name: Name | None = None


class LoopSpec(Conditional):
    """Repeats its steps while an expression is true."""

    kind: ClassVar[str] = "while"
    while_: Text = Field(alias="while")
    rounds: Annotated[Count, Field(le=MAX_ROUNDS)]
    """The most times that the steps run."""
    steps: Annotated[list[Step], Field(min_length=1)]
    name: Name | None = None
    """The column for a list of what each round set."""


def _tag(step: object) -> str:
    if isinstance(step, dict):
        return next((f"<{kind.kind}>" for kind in OTHER_STEPS if kind.kind in step), "<generate>")
    return f"<{getattr(step, 'kind', 'generate')}>"


OTHER_STEPS = (
    KeepSpec,
    DedupSpec,
    SetSpec,
    PythonSpec,
    ExplodeSpec,
    ChunkSpec,
    BestSpec,
    VoteSpec,
    CollectSpec,
    CapSpec,
    LoopSpec,
)
Step = Annotated[
    Annotated[GenerateSpec, Tag("<generate>")]
    | Annotated[KeepSpec, Tag("<keep>")]
    | Annotated[DedupSpec, Tag("<dedup>")]
    | Annotated[SetSpec, Tag("<set>")]
    | Annotated[PythonSpec, Tag("<python>")]
    | Annotated[ExplodeSpec, Tag("<explode>")]
    | Annotated[ChunkSpec, Tag("<chunk>")]
    | Annotated[BestSpec, Tag("<best>")]
    | Annotated[VoteSpec, Tag("<vote>")]
    | Annotated[CollectSpec, Tag("<collect>")]
    | Annotated[CapSpec, Tag("<cap>")]
    | Annotated[LoopSpec, Tag("<while>")],
    Discriminator(_tag),
]


def makes_pieces(step: Step) -> bool:
    return isinstance(step, ChunkSpec | ExplodeSpec)


def may_replace(step: Step, in_loop: bool) -> bool:
    """Whether the step may be named as a column that rows have already."""
    return in_loop or isinstance(step, ChunkSpec) or bool(getattr(step, "when", None))


def labels(steps: list[tuple[str | None, str]]) -> list[str]:
    """What each is called, from its name and its kind: `answer`, `keep`, `answer 2`, `keep 2`."""
    names, taken = {name for name, _ in steps}, dict[str, None]()
    for name, kind in steps:
        numbered = (f"{name or kind} {number}" for number in count(2))
        options = chain([name] if name else [] if kind in names else [kind], numbered)
        taken[next(each for each in options if each not in taken)] = None
    return list(taken)
