"""A job's steps, compiled, and checked against its input's columns."""

from __future__ import annotations

import difflib
import math
import os
from collections.abc import Callable, Collection

from pipeline import inputs
from pipeline.feedback.errors import JobError
from pipeline.job.job import Location
from pipeline.job.steps import GenerateSpec
from pipeline.records.values import Columns, find_column
from pipeline.steps.base import Context, OrderedStep, Step
from pipeline.steps.columns import Chunk, Explode, Keep, Read, Set, Splitting
from pipeline.steps.dedup import Dedup
from pipeline.steps.export import Chat, Export, Preference
from pipeline.steps.generate import Generate, Samples
from pipeline.steps.groups import Best
from pipeline.steps.item import Item
from pipeline.steps.lint import lint
from pipeline.steps.python import Python
from pipeline.store import Queued, row_name

_KINDS: dict[str, Callable[..., Step]] = {
    "keep": Keep,
    "dedup": Dedup,
    "set": Set,
    "python": Python,
    "explode": Explode,
    "chunk": Chunk,
    "best": Best,
}
_EXPORTS = {"chat": Chat, "preference": Preference}
_META_KEYS = ("id", "sample", "source")


class Plan:
    def __init__(self, context: Context) -> None:
        self.context, job = context, context.job
        self.guesses = inputs.Guesses()  # at the shape of a table's file
        self.tables = {
            name: inputs.read_table(path, self.guesses, job.input.encoding)
            for name, path in job.tables.items()
        }
        self.steps: list[Step] = [Read(context, ("input",), "input")]
        self.generating: list[Generate] = []
        resolved = job.resolved_steps()
        taken = {spec.name for _, spec in resolved}
        for location, spec in resolved:
            if isinstance(spec, GenerateSpec):
                self._add_generate(location, spec)
                continue
            labels = (spec.kind, *(f"{spec.kind} {n}" for n in range(2, len(resolved) + 2)))
            taken.add(name := spec.name or next(each for each in labels if each not in taken))
            self.steps.append(_KINDS[spec.kind](context, location, name, spec))
        self.steps.append(_EXPORTS.get(job.output.format, Export)(context, self.generating))
        # How many rows an item at each step stands for.
        self.weights = [
            math.prod(step.fan_out for step in self.steps[number:])
            for number in range(len(self.steps) + 1)
        ]

    @property
    def speakers(self) -> list[Generate]:
        """Whatever sends requests, simulated users too, in the order of first use."""
        return [each for step in self.generating for each in (step.user, step) if each]

    @property
    def in_order(self) -> bool:
        """Whether rows are decided in input order, and so should be started in it."""
        return bool(self.context.job.target) or any(isinstance(s, OrderedStep) for s in self.steps)

    @property
    def final_weights(self) -> bool:
        """Whether `weights` are exact, and so the number of rows is known beforehand."""
        return not any(isinstance(step, Splitting) for step in self.steps)

    def first_item(self, queued: Queued) -> Item:
        """An input row, before any step."""
        row, spec = queued.row, self.context.job.input
        name = row_name(queued.id, queued.occurrence)
        meta: Columns = {"id": name, "sample": 0, "source": {"file": row.file, "line": row.line}}
        if "_meta" in row.columns:  # the input is another job's output
            meta["input"] = row.columns.pop("_meta")
        # Copies of a document belong in one split, but a grid's copies are all that it has.
        group = queued.id if spec.path or spec.dataset else name
        place = queued.position.to_bytes(8)
        columns = row.columns
        return Item(
            queued.position, place, name, columns, columns, meta, self.tables, group, row.error
        )

    def check_columns(self, columns: Collection[str]) -> None:
        """Refuse a name that is given twice, or that no row could have. Warn of misread ones."""
        job = self.context.job
        for table in self.tables:
            if table in columns:
                raise JobError(f"{job.where('tables', table)}: the input has a column of this name")
        known = dict.fromkeys([*columns, *self.tables, "row", "_meta"])
        for step in self.steps:
            for template in step.templates:
                _check_known(template.needs, known, template.where)
            for template in step.user.templates if isinstance(step, Generate) and step.user else ():
                _check_known(template.needs, [*known, "history"], template.where)
            for name in (*step.columns, *step.optional_columns):
                if name in known:
                    owner = "the input" if name in columns else "the job"
                    raise JobError(
                        f"{step.where()}: {owner} already has a column {name}; "
                        "set name to give this step's column another"
                    )
                known[name] = None
        _check_known(job.output.columns or [], known, job.where("output", "columns"))
        lint(self.steps, columns)

    def _add_generate(self, location: Location, spec: GenerateSpec) -> None:
        if spec.name in _META_KEYS:
            where = self.context.job.where(*location, "name")
            raise JobError(f"{where}: _meta.{spec.name} is taken, so choose another name")
        repeat = sum(_asks(step.spec) == _asks(spec) for step in self.generating)
        step = Generate(self.context, location, spec.name, spec, repeat)
        if spec.sampling.n > 1 or step.prompter.from_row:
            self.steps.append(Samples(step))
        if self.generating:
            self.generating[-1].is_continued = _begin_alike(self.generating[-1], step)
        self.steps.append(step)
        self.generating.append(step)


def _asks(spec: GenerateSpec) -> tuple[object, ...]:
    return spec.system, spec.prompt, spec.messages, spec.turns


def _begin_alike(first: Generate, second: Generate) -> bool:
    """Whether two steps' prompts share a row's own text, as a writer's and its judge's may."""
    texts = [f"{step.spec.system}\0{step.spec.prompt}" for step in (first, second)]
    return first.model == second.model and "}}" in os.path.commonprefix(texts)  # noqa: RUF071


def _check_known(names: list[str], known: Collection[str], where: str) -> None:
    for name in names:
        if not find_column(known, name):
            near = difflib.get_close_matches(name, list(known), n=1)
            have = ", ".join([each for each in known if each not in ("row", "_meta")][:20])
            advice = (
                f"did you mean {near[0]}?" if near else f"rows have {have or 'no columns'} here"
            )
            raise JobError(f"{where}: {name} is undefined; {advice}")
