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
from pipeline.job import steps as written
from pipeline.job.job import Location, body
from pipeline.steps.base import Context, Step
from pipeline.steps.cap import Cap
from pipeline.steps.columns import Keep, Read, Set
from pipeline.steps.dedup import Dedup, EmbedStep, dedup_step
from pipeline.steps.exports import RankedPair, export_step
from pipeline.steps.flow import Loop, LoopEnd, RoundEnd, RoundStart, When
from pipeline.steps.generate import Generate
from pipeline.steps.gold import Gold, Grade
from pipeline.steps.groups import Best, Collect, GroupStep, Vote
from pipeline.steps.model_step import ModelStep
from pipeline.steps.nesting import Level, Nesting
from pipeline.steps.python import Python
from pipeline.steps.samples import Samples
from pipeline.steps.scoring import Likelihood, Probabilities
from pipeline.steps.splits import Chunk, Explode, Splitting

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
_META_KEYS = ("id", "sample", "source")


@dataclass
class _Block:
    """The job's own steps, or those of a loop's round."""

    outer: _Block | None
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
        block = _Block(None, [], [Read(context, ("input",), "input")])
        for location, spec in context.job.resolved_steps():
            self._add(block, location, spec)
        generating = [
            step for step in block.makers if isinstance(step, ModelStep) and step.converses
        ]
        sampled = block.nesting.sampled(by=bool(context.job.output.by))
        self._append(block, export_step(context, generating, sampled))
        if isinstance(last := block.steps[-1], RankedPair):
            self._rank(block, last, None)
        self.steps, self.makers = block.steps, block.makers
        for step, splits in self._open_splits.items():
            step.open_splits = {n for n, each in enumerate(self.steps) if each in splits}

    def _append(self, block: _Block, step: Step) -> None:
        block.steps.append(step)
        self.visible[step] = _columns(block.makers, optional=True)
        self.inside[step] = block.open_splits
        if step.columns:
            block.makers = [*block.makers, step]

    def _add(self, block: _Block, location: Location, spec: written.Step) -> None:
        context, start, before, when = self._context, len(block.steps), block.makers, None
        name = spec.name or context.labels[location]
        if block.outer and (key := _needs_all_rows(spec)):
            raise JobError(
                f"{context.job.where(*location, key)}: {key} cannot be inside while, since it "
                "compares rows that are in different rounds; put it after the loop"
            )
        if test := getattr(spec, "when", None):
            self._append(block, when := When(context, location, name, test))
        if isinstance(spec, written.GenerateSpec):
            step: Step = self._generate(location, spec)
        else:
            step = _KINDS[spec.kind](context, location, name, spec)
        step.may_replace = written.may_replace(spec, in_loop=bool(block.outer))
        self._split(block, step, start, is_certain=not when and not block.outer)
        gold = Gold(step, source, when) if (source := getattr(spec, "gold", None)) else None
        if gold:
            self._append(block, gold)
        if isinstance(step, Dedup) and step.spec.embedding:
            self._append(block, EmbedStep(step, step.spec.embedding))
        self._append(block, step)
        if isinstance(spec, written.LoopSpec):
            self._repeat(block, cast(Loop, step), spec)
        elif isinstance(spec, written.BestSpec):
            self._rank(block, cast(Best, step), spec)
        elif isinstance(step, GroupStep):
            self._join(block, step, spec.kind)
        if gold:
            self._open_splits[gold] = block.open_splits
            self._append(block, Grade(step))
        if when:
            when.guarded = block.steps[start + 1 :]
            when.new_columns = _columns(block.makers[len(before) :])

    def _split(self, block: _Block, step: Step, start: int, is_certain: bool) -> None:
        """Open the split that the step is, or that its `n` needs before it."""
        at = len(block.steps)
        if isinstance(step, Splitting):
            block.nesting.add(Level(step, at, start, block.makers))
        elif isinstance(step, ModelStep) and (step.spec.sampling.n > 1 or step.prompter.from_row):
            self._append(block, samples := Samples(step))
            if step.spec.sampling.n > 1:
                block.nesting.add(Level(samples, at, start, block.makers))
                samples.fan_out = samples.fan_out if is_certain else None

    def _rank(self, block: _Block, step: GroupStep, spec: written.BestSpec | None) -> None:
        """Find the group of the last step, which is a `best` or else a `preference`."""
        if step.by:
            return
        spanned, has_top = block.nesting.ranked(), spec is not None and spec.top is not None
        if not spanned and (has_top or block.outer):
            raise _one_row_groups(block, step, "top" if has_top else "best")
        if block.outer or (spanned and isinstance(spanned[0].split, Samples)):
            step.reach = len(block.steps) - 1 - spanned[0].start
        if not has_top:
            block.nesting.close_ranked()

    def _join(self, block: _Block, step: GroupStep, kind: str) -> None:
        """Find the group of the last step, which is a `vote` or a `collect`."""
        self._open_splits[step] = block.open_splits
        if step.by:
            return
        if not block.nesting.open:
            raise _one_row_groups(block, step, kind)
        level, at = block.nesting.close_latest(), len(block.steps) - 1
        step.reach = at - level.start
        if isinstance(step, Collect):
            level.split.to_collect, level.split.fan_out = at - level.at, None
            block.makers = [*level.makers, step]

    def _repeat(self, block: _Block, loop: Loop, spec: written.LoopSpec) -> None:
        """Add every round of the loop, which is the last step."""
        inner = _Block(block, block.makers)
        for location, each in body(loop.location, spec):
            self._add(inner, location, each)
        if levels := inner.nesting.open:
            raise JobError(
                f"{levels[0].split.where()}: this splits the row, and a split inside while must "
                "close within its round; add best, vote or collect after it"
            )
        loop.new_columns = _columns(inner.makers[len(block.makers) :])
        for step in {loop, *inner.steps} & self.visible.keys():  # from the round before, or null
            self.visible[step] = [*self.visible[step], *loop.new_columns, "round"]
        steps = [*inner.steps, RoundEnd(loop)]
        size = spec.rounds * (1 + len(steps))
        if len(block.steps) + size > MAX_STEPS:
            raise JobError(
                f"{loop.where('rounds')}: all rounds together come to over {MAX_STEPS:,} steps"
            )
        for done in range(spec.rounds):
            block.steps += [RoundStart(loop, done + 1, size - done * (1 + len(steps)) - 1), *steps]
        block.steps.append(LoopEnd(loop))
        block.makers = inner.makers

    def _generate(self, location: Location, spec: written.GenerateSpec) -> ModelStep:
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


def _asks(spec: written.GenerateSpec) -> tuple[object, ...]:
    return spec.system, spec.prompt, spec.messages, spec.turns, spec.likelihood


def _begin_alike(first: ModelStep, second: ModelStep) -> bool:
    """Whether two steps' prompts share a row's own text, as a writer's and its judge's may."""
    texts = [f"{step.spec.system}\0{step.spec.prompt}" for step in (first, second)]
    return first.model == second.model and "}}" in os.path.commonprefix(texts)  # noqa: RUF071


def _columns(makers: list[Step], optional: bool = False) -> list[str]:
    names = (name for step in makers for name in (*step.columns, *step.optional_columns * optional))
    return list(dict.fromkeys(names))


def _needs_all_rows(spec: written.Step) -> str | None:
    """The key that makes it so."""
    if spec.kind in ("dedup", "cap"):
        return spec.kind
    return "by" if getattr(spec, "by", None) else None


def _one_row_groups(block: _Block, step: Step, key: str) -> JobError:
    advice = "in the same round" if block.outer else "before it, or name the groups with by"
    return JobError(
        f"{step.where(key)}: each group would be one row, since no split is open here; "
        f"add n, explode or chunk {advice}"
    )
