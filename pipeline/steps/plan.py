"""A job's steps, compiled, and checked against its input's columns."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator
from functools import cached_property

from pipeline import inputs
from pipeline.feedback.errors import JobError
from pipeline.feedback.wording import undefined
from pipeline.job import Input
from pipeline.job.job import TargetByValue
from pipeline.records.values import Columns, Value, find_column
from pipeline.steps.base import Context, Step
from pipeline.steps.compiler import Compiler
from pipeline.steps.exports.splits import group_by_prompt, group_of
from pipeline.steps.flow import Loop
from pipeline.steps.item import Cuts, Item, Origin
from pipeline.steps.lint import lint, lint_images, names_seen_by
from pipeline.steps.model_step import ModelStep
from pipeline.steps.reach import Reach
from pipeline.steps.reuse import plan_reuse
from pipeline.steps.savings import Savings
from pipeline.steps.target import TargetChecks
from pipeline.steps.truncation import of_earlier_job
from pipeline.store import Queued, row_name
from pipeline.templates import Compiled


class Plan:
    def __init__(self, context: Context) -> None:
        self.context = context
        job = context.job
        self.guesses = inputs.Guesses()  # at the shape of a table's file
        self.table_files = [
            inputs.open_input(Input(path=[path]), job.folder) for path in job.tables.values()
        ]
        self.tables = {
            name: inputs.read_table(path, self.guesses, job.input.encoding, context.extractions)
            for name, path in job.tables.items()
        }
        compiled = Compiler(context)
        self.tree = compiled.tree
        self.stages = compiled.stages
        self.steps = [stage.step for stage in compiled.stages]  # by their numbers
        self.golds = [stage.gold for stage in compiled.stages if stage.gold]
        self.generating = compiled.generating
        self.exports = compiled.exports  # the last steps, one for each output
        self._visible = compiled.visible
        self._sources = compiled.sources
        self._inside = compiled.inside
        self.reach = Reach(self.stages, compiled.groups)
        self.target: TargetChecks | None = None
        if isinstance(job.target, TargetByValue):
            self.target = TargetChecks(job.target, self.stages, self.reach)
        self.savings = Savings(self.stages, compiled.groups, self.reach).descriptions
        plan_reuse(self.stages)
        # How many rows an item that is at each step will come to, as far as is known.
        fan_outs = [step.fan_out or 1 for step in self.steps]
        self.weights = [math.prod(fan_outs[at + 1 :]) for at in range(len(fan_outs))]

    @property
    def model_steps(self) -> list[ModelStep]:
        """Whatever sends requests, simulated users too, in the order of first use."""
        return [
            each for step in self.steps for each in step.model_steps if isinstance(each, ModelStep)
        ]

    @property
    def in_order(self) -> bool:
        """Whether rows are decided in input order, and so should be started in it."""
        return bool(self.context.job.target) or any(step.is_ordered for step in self.steps)

    @property
    def is_cut_by_limit(self) -> bool:
        """Whether the input may have more rows than the index."""
        return len(self.context.index.spool) == self.context.job.input.limit

    @property
    def final_weights(self) -> bool:
        """Whether `weights` are exact, and so the number of rows is known beforehand."""
        return all(step.fan_out for step in self.steps)

    def ahead(self, start: int) -> Iterator[tuple[ModelStep, float]]:
        """The generating steps that an item at that step has ahead, each with how often.

        A piece counts as one row, and a loop may have all its rounds left. What follows a `collect`
        is left to the row that waits there.
        """
        here = self.steps[start]
        collected = {split for split in self._inside[here] if split.is_collected}
        loops = self._loops_around(start)
        for step in self.steps[loops[0].number if loops else start :]:
            if isinstance(step, ModelStep) and collected.issubset(self._inside[step]):
                rounds = math.prod(loop.most_rounds for loop in self._loops_around(step.number))
                if step.number < start:
                    rounds -= 1
                yield step, rounds * self._samples(step) / self._samples(here)

    def _loops_around(self, number: int) -> list[Loop]:
        """Outermost first."""
        around = (stage.step for stage in self.stages[: number + 1] if stage.last >= number)
        return [step for step in around if isinstance(step, Loop)]

    def _samples(self, step: Step) -> int:
        return math.prod(split.n for split in self._inside[step])

    @cached_property
    def _job_outputs(self) -> set[str]:
        return set(self.context.index.facts.job_outputs)

    def first_item(self, queued: Queued) -> Item:
        """An input row, before any step."""
        row = queued.row
        spec = self.context.job.input
        row_id = row_name(queued.id, queued.occurrence)
        name = queued.alias or row_id
        meta: Columns = {"id": row_id, "sample": 0, "source": {"file": row.file, "line": row.line}}
        # Copies of a document belong in one split, but a grid's copies are all that it has.
        group = queued.id if spec.path or spec.dataset else row_id
        columns = row.columns
        cuts: Cuts = {}
        if "_meta" in columns:  # the input is another job's output
            meta["input"] = earlier = inputs.with_public_sources(columns.pop("_meta"))
            if isinstance(earlier, dict):
                group = group_of(earlier) or group
                cuts = of_earlier_job(columns, earlier)
        elif row.file in self._job_outputs:
            group = group_by_prompt(columns) or group
        origin = Origin(queued.position, name, columns, self.tables, group, row.error)
        return Item(origin, queued.position.to_bytes(8), name, columns, meta, cuts=cuts)

    def check_columns(self, columns: Collection[str]) -> None:
        """Refuse a name that is given twice, that no row could have, or that is misread."""
        job = self.context.job
        for table in self.tables:
            if table in columns:
                raise JobError(f"{job.where('tables', table)}: the input has a column of this name")
        if "_meta" in columns:
            self._check_earlier_meta_stays()
        given = [*columns, *self.tables, "row", "_meta"]
        spare: list[str] = []
        for step, visible in self._visible.items():
            known = dict.fromkeys([*given, *visible])
            for template in step.templates:
                _check_needs(template, [*known, *names_seen_by(step, template)], spare)
            taken = [*self.tables, "row", "_meta"] if step.may_replace else known
            for name in (*step.columns, *step.optional_columns):
                if name in taken:
                    owner = "the input" if name in columns else "the job"
                    raise JobError(
                        f"{step.where()}: {owner} already has a column {name}; "
                        "set name to give this step's column another"
                    )
            if find_column(known, "tools") or find_column(known, "body"):  # of a Batch request
                spare += step.spare_columns
        at_end = [*given, *self._visible[self.steps[-1]]]
        for export in self.exports:
            for name in export.spec.columns if isinstance(export.spec.columns, list) else ():
                if fault := _undefined(name, at_end, spare):
                    raise JobError(f"{export.where('columns')}: {fault}")
        if self.target:
            early = [*given, *self._visible[self.target.first_model_step]]
            self.target.check_reads(early)
            _check_needs(self.target.by, early, [])
        lint(self._visible, columns)
        lint_images(self.steps, self.context.index.spool.first_columns())

    def _check_earlier_meta_stays(self) -> None:
        """`_meta.input` tells a row's split, and a step of that name would write over it."""
        for step in self.steps:
            if step.name == "input" and (step.is_optional or isinstance(step, ModelStep)):
                raise JobError(
                    f"{step.where('name')}: _meta.input is taken by the notes of the job that "
                    "wrote these rows, so choose another name"
                )

    def check_reads(self, expression: Compiled) -> None:
        """Refuse an expression that needs a column which no row has at any step."""
        known = [*self.context.index.facts.columns, *self.tables, "row", "_meta", "round"]
        for step, visible in self._visible.items():
            known += [*visible, *step.spare_columns]
        _check_needs(expression, dict.fromkeys(known), [])

    def schemas(self, input_columns: Collection[str]) -> Columns:
        """The JSON Schema of each column that the steps leave. A replaced one may be anything."""
        found: dict[str, list[Value]] = {}
        for step in self._sources:
            for name, schema in step.columns.items():
                found.setdefault(name, [{}] if name in input_columns else []).append(schema)
        return {name: _common(schemas) for name, schemas in found.items()}

    def note_failure(self, item: Item) -> None:
        """A row that fails is wrong for each step with a `gold` that it has never got through."""
        first = item.step
        for loop, latest in zip(self._loops_around(item.step), item.rounds, strict=False):
            if latest.number > 1:
                first = max(first, self.stages[loop.number].last + 1)
        for gold in self.golds:
            if gold.step.number >= first:
                gold.note_failure(item)


def _common(schemas: list[Value]) -> Value:
    return schemas[0] if all(each == schemas[0] for each in schemas) else {}


def _check_needs(template: Compiled, known: Collection[str], spare: list[str]) -> None:
    for name in template.needs:
        if fault := _undefined(name, known, spare):
            raise template.refusal(fault, template.line_of(name))


def _undefined(name: str, known: Collection[str], spare: list[str]) -> str | None:
    """What to say if no row has a column of this name."""
    return None if find_column(known, name) or name in spare else undefined(name, known)
