"""From a job's steps as they are written to the flat list that rows walk.

It follows what a row has at each step, its columns and its open splits, and so can refuse a step
whose group could not be meant.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import cast

from pipeline.feedback.errors import JobError
from pipeline.job.job import Location, body
from pipeline.job.steps import BestSpec, GenerateSpec, LoopSpec, may_replace
from pipeline.job.steps import Step as StepSpec
from pipeline.steps.base import Context, Step
from pipeline.steps.cap import Cap
from pipeline.steps.columns import Keep, Read, Set
from pipeline.steps.dedup import Dedup, EmbedStep, dedup_step
from pipeline.steps.exports import ADDED_META_KEYS, Chat, RankedPair, export_step
from pipeline.steps.flow import Loop, LoopEnd, RoundEnd, RoundStart, When
from pipeline.steps.generate import Generate
from pipeline.steps.gold import Gold, Grade
from pipeline.steps.groups import Best, Collect, GroupStep, Vote
from pipeline.steps.model_step import ModelStep
from pipeline.steps.nesting import Level, Nesting
from pipeline.steps.python import Python
from pipeline.steps.samples import Samples
from pipeline.steps.scoring import Likelihood, Probabilities
from pipeline.steps.splits import Chunk, Explode, Pieces, Splitting

MAX_STEPS = 10_000  # with each loop written out

_KINDS: dict[str, Callable[..., Step]] = {
    "keep": Keep,
    "dedup": dedup_step,
    "set": Set,
    "python": Python,
    "explode": Explode,
    "chunk": Chunk,
    "best": Best,
    "vote": Vote,
    "collect": Collect,
    "cap": Cap,
    "while": Loop,
}
_META_KEYS = ("id", "sample", "source", *ADDED_META_KEYS)


@dataclass
class _Scope:
    """The job's own steps, or those of a loop's round."""

    outer: _Scope | None
    makers: list[Step]  # the steps whose columns a row has by now
    steps: list[Step] = field(default_factory=list)
    nesting: Nesting = field(default_factory=Nesting)

    @property
    def open_splits(self) -> list[Splitting]:
        own = [level.split for level in self.nesting.open]
        return self.outer.open_splits + own if self.outer else own


class Compiler:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.generating: list[ModelStep] = []
        self.visible: dict[Step, list[str]] = {}  # what each can read, beside the input and tables
        self.inside: dict[Step, list[Splitting]] = {}  # the splits that are open at each
        self._open_splits: dict[GroupStep | Gold, list[Splitting]] = {}
        scope = _Scope(None, [], [Read(context, ("input",), "input")])
        for location, spec in context.job.resolved_steps():
            self._add(scope, location, spec)
        generating = [
            step for step in scope.makers if isinstance(step, ModelStep) and step.converses
        ]
        sampled = scope.nesting.sampled(by=bool(context.job.output.by))
        self.export = export_step(context, generating, sampled)
        self._append(scope, self.export)
        if isinstance(self.export, RankedPair):
            self._rank(scope, self.export, None)
        if isinstance(self.export, Chat) and self.export.default_step:
            _check_own_conversation(scope, self.export, self.export.default_step)
        self.steps, self.makers = scope.steps, scope.makers
        for step, splits in self._open_splits.items():
            step.open_splits = {n for n, each in enumerate(self.steps) if each in splits}

    def _append(self, scope: _Scope, step: Step) -> None:
        scope.steps.append(step)
        self.visible[step] = _columns(scope.makers, optional=True)
        self.inside[step] = scope.open_splits
        if step.columns:
            scope.makers = [*scope.makers, step]

    def _add(self, scope: _Scope, location: Location, spec: StepSpec) -> None:
        context, start, before, when = self._context, len(scope.steps), scope.makers, None
        name = spec.name or context.labels[location]
        if scope.outer and (key := _needs_all_rows(spec)):
            raise JobError(
                f"{context.job.where(*location, key)}: {key} cannot be inside while, since it "
                "compares rows that are in different rounds; put it after the loop"
            )
        if test := getattr(spec, "when", None):
            self._append(scope, when := When(context, location, name, test))
        if isinstance(spec, GenerateSpec):
            step: Step = self._generate(location, spec)
        else:
            step = _KINDS[spec.kind](context, location, name, spec)
        step.may_replace = may_replace(spec, in_loop=bool(scope.outer))
        self._split(scope, step, start, is_certain=not when and not scope.outer)
        gold = Gold(step, source, when) if (source := getattr(spec, "gold", None)) else None
        if gold:
            self._append(scope, gold)
        if isinstance(step, Dedup) and step.spec.embedding:
            self._append(scope, EmbedStep(step, step.spec.embedding))
        self._append(scope, step)
        if isinstance(spec, LoopSpec):
            self._repeat(scope, cast(Loop, step), spec)
        elif isinstance(spec, BestSpec):
            self._rank(scope, cast(Best, step), spec)
        elif isinstance(step, GroupStep):
            self._join(scope, step, spec.kind)
        if gold:
            self._open_splits[gold] = scope.open_splits
            self._append(scope, Grade(step))
        if when:
            when.guarded = scope.steps[start + 1 :]
            when.new_columns = _columns(scope.makers[len(before) :])

    def _split(self, scope: _Scope, step: Step, start: int, is_certain: bool) -> None:
        """Open the split that the step is, or that its `n` needs before it."""
        at = len(scope.steps)
        if isinstance(step, Splitting):
            scope.nesting.add(Level(step, at, start, scope.makers))
        elif isinstance(step, ModelStep) and (step.spec.sampling.n > 1 or step.prompter.from_row):
            self._append(scope, samples := Samples(step))
            if step.spec.sampling.n > 1:
                scope.nesting.add(Level(samples, at, start, scope.makers))
                samples.fan_out = samples.fan_out if is_certain else None

    def _rank(self, scope: _Scope, step: GroupStep, spec: BestSpec | None) -> None:
        """Find the group of the last step, which is a `best` or else a `preference`."""
        if step.by:
            return
        spanned, has_top = scope.nesting.ranked(), spec is not None and spec.top is not None
        if not spanned and (has_top or scope.outer):
            raise _one_row_groups(scope, step, "top" if has_top else "best")
        if scope.outer or (spanned and isinstance(spanned[0].split, Samples)):
            step.reach = len(scope.steps) - 1 - spanned[0].start
        if not has_top:
            scope.nesting.close_ranked()

    def _join(self, scope: _Scope, step: GroupStep, kind: str) -> None:
        """Find the group of the last step, which is a `vote` or a `collect`."""
        self._open_splits[step] = scope.open_splits
        if step.by:
            return
        if not scope.nesting.open:
            raise _one_row_groups(scope, step, kind)
        level, at = scope.nesting.close_latest(), len(scope.steps) - 1
        step.reach = at - level.start
        if isinstance(step, Collect):
            level.split.to_collect, level.split.fan_out = at - level.at, None
            scope.makers = [*level.makers, step]

    def _repeat(self, scope: _Scope, loop: Loop, spec: LoopSpec) -> None:
        """Add every round of the loop, which is the last step."""
        inner = _Scope(scope, scope.makers)
        for location, each in body(loop.location, spec):
            self._add(inner, location, each)
        if levels := inner.nesting.open:
            raise JobError(
                f"{levels[0].split.where()}: this splits the row, and a split inside while must "
                "close within its round; add best, vote or collect after it"
            )
        loop.new_columns = _columns(inner.makers[len(scope.makers) :])
        for step in {loop, *inner.steps} & self.visible.keys():  # from the round before, or null
            self.visible[step] = [*self.visible[step], *loop.new_columns, "round"]
        steps = [*inner.steps, RoundEnd(loop)]
        size = spec.rounds * (1 + len(steps))
        if len(scope.steps) + size > MAX_STEPS:
            raise JobError(
                f"{loop.where('rounds')}: all rounds together come to over {MAX_STEPS:,} steps"
            )
        for done in range(spec.rounds):
            scope.steps += [RoundStart(loop, done + 1, size - done * (1 + len(steps)) - 1), *steps]
        scope.steps.append(LoopEnd(loop))
        scope.makers = inner.makers

    def _generate(self, location: Location, spec: GenerateSpec) -> ModelStep:
        if spec.name in _META_KEYS:
            where = self._context.job.where(*location, "name")
            raise JobError(f"{where}: _meta.{spec.name} is taken, so choose another name")
        repeat = sum(_asks(step.spec) == _asks(spec) for step in self.generating)
        kind = Likelihood if spec.likelihood else Probabilities if spec.probabilities else Generate
        step = kind(self._context, location, spec.name, spec, repeat)
        if self.generating:
            self.generating[-1].is_continued = _begin_alike(self.generating[-1], step)
        self.generating.append(step)
        return step


def _asks(spec: GenerateSpec) -> tuple[object, ...]:
    return spec.system, spec.prompt, spec.messages, spec.turns, spec.likelihood


def _begin_alike(first: ModelStep, second: ModelStep) -> bool:
    """Whether two steps' prompts share a row's own text, as a writer's and its judge's may."""
    texts = [f"{step.spec.system}\0{step.spec.prompt}" for step in (first, second)]
    return first.model == second.model and "}}" in os.path.commonprefix(texts)  # noqa: RUF071


def _columns(makers: list[Step], optional: bool = False) -> list[str]:
    names = (name for step in makers for name in (*step.columns, *step.optional_columns * optional))
    return list(dict.fromkeys(names))


def _needs_all_rows(spec: StepSpec) -> str | None:
    """The key that makes it so."""
    if spec.kind in ("dedup", "cap"):
        return spec.kind
    return "by" if getattr(spec, "by", None) else None


def _check_own_conversation(scope: _Scope, export: Step, name: str) -> None:
    """Pieces that are made after a step has answered would all write its one conversation."""
    answering = [step for step in scope.makers if step.name == name]
    for level in scope.nesting.open:
        if isinstance(level.split, Pieces) and all(step in level.makers for step in answering):
            raise JobError(
                f"{export.where()}: every piece that {level.split.label} makes would write the "
                f"same conversation, that of {name}; give prompt and completion, or messages"
            )


def _one_row_groups(scope: _Scope, step: Step, key: str) -> JobError:
    advice = "in the same round" if scope.outer else "before it, or name the groups with by"
    return JobError(
        f"{step.where(key)}: each group would be one row, since no split is open here; "
        f"add n, explode or chunk {advice}"
    )
