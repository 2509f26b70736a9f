"""The one pass over the input before generating, and the order in which rows are started."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

from pipeline import inputs
from pipeline.documents.extractions import EXTRACTED, Extractions
from pipeline.documents.parts import Extracting
from pipeline.feedback.errors import JobError, RunError
from pipeline.feedback.notices import Tell
from pipeline.inputs.conversations import REQUEST_COLUMNS
from pipeline.job import Job
from pipeline.records import Row, keys, values
from pipeline.runner import fingerprint
from pipeline.runner.run_folder import answers_folder
from pipeline.steps import Plan
from pipeline.steps.dedup import Dedup
from pipeline.store import Answers, Store

# Called now and then with the rows read, or with the document that is being read. It may raise.
Tick = Callable[[int | Extracting], object]

_TICK_ROWS = 256
_COMMIT_ROWS = 16 * 1024
_SORTED_ABOVE = 256  # fewer rows go to the engine together, and it groups them itself
# A prompt's sketch is every 16th character. Twelve alike mean some 200 characters shared.
_STRIDE, _SHARED, _SKETCH = 16, 12, 4096


def open_source(job: Job) -> inputs.Source:
    source = inputs.open_input(job.input, job.folder)
    written = (job.output.path, job.output.run_folder / "rejected.jsonl")
    if any(map(source.would_read, written)):
        raise JobError(
            f"{job.where('output')}: {job.output.path} would be read as input too; "
            "write it somewhere that `input` does not reach"
        )
    return source


def extractions_of(job: Job, answers: Answers, tick: Tick = lambda progress: None) -> Extractions:
    """They lie beside the job's answers, and only a command that may add to those adds to them."""
    return Extractions(answers_folder(job) / EXTRACTED, answers.writable, tick)


def prepare(
    plan: Plan,
    source: inputs.Source,
    answers: Answers,
    index: Store,
    tick: Tick,
    tell: Tell,
    restart: bool = False,
) -> int:
    """Bring the index up to date with the job. Returns how many rows have left the input."""
    job, extractions, departed = plan.context.job, plan.context.extractions, 0
    if plan.context.retry_failed and extractions.forget_rejections():
        index.facts.set(input=None)
    if index.facts.get("input") != (version := fingerprint.of_input(job, source)):
        with index.all_or_nothing():
            index.facts.set(input=None, job=None)
            try:
                columns = _spool(job, source.rows(extractions), index, tick)
            except JobError:  # which a wrong guess at the header may have caused
                for notice in source.notices:
                    tell(notice)
                raise
            check_unchanged(source, index, extractions)
            departed = index.spool.departed()
            index.facts.set(input=version, columns=columns, notices=source.notices)
    for notice in (*index.facts.get("notices", []), *plan.guesses):
        tell(notice)
    if len(index.spool):  # rows from Python may be none, which says nothing of their columns
        plan.check_columns(index.facts.get("columns"))
    version = fingerprint.of_job(job, source, plan.context.pin, plan.context.redone)
    restart = restart or index.facts.get("retry")  # some rows failed for a passing reason
    if restart or not fingerprint.index_holds(job, version, answers, index):
        with index.all_or_nothing():
            for table in (index.outcomes, index.seen, index.neighbours, index.quotas, index.groups):
                table.clear()
            if plan.in_order or not plan.generating or len(index.spool) <= _SORTED_ABOVE:
                index.spool.enqueue()
            else:
                index.spool.enqueue_by_prefix(_sketches(plan, index, tick), _SHARED)
            dedups = [step for step in plan.steps if isinstance(step, Dedup)]
            index.facts.set(checks=[step.prepare(tick) for step in dedups])
            names = [step.label for step in plan.steps]
            index.facts.set(
                job=version, steps=names, scored=0, modules=[], retry=False, outdated={}
            )
    index.commit()
    return departed


def check_unchanged(source: inputs.Source, index: Store, extractions: Extractions) -> None:
    """Raise `RunError` if the input's rows are no longer those in the index."""
    try:
        source.check_unchanged()
    except RunError:
        with suppress(JobError, OSError):
            if index.spool.holds(source.rows(extractions)):  # a file was only touched
                return
        raise


def _spool(job: Job, rows: Iterable[Row], index: Store, tick: Tick) -> list[str]:
    """Copy the rows into the index, each with its id. Returns the names of all their columns."""
    index.spool.clear()
    namer, batch = _Namer(job.input.id), []
    for count, row in enumerate(rows, 1):
        batch.append(namer.name(row))
        if count % _TICK_ROWS == 0:
            index.spool.extend(batch)
            batch.clear()
            tick(count)
        if count % _COMMIT_ROWS == 0:
            index.commit()
    index.spool.extend(batch)
    if job.input.id and len(index.spool) and not values.find_column(namer.columns, job.input.id):
        have = ", ".join(list(namer.columns)[:20])
        raise JobError(f"{job.where('input', 'id')}: no row has this column; they have {have}")
    index.spool.number_repeats()
    if clash := index.spool.clash(job.input.repeat):
        name, first, second = clash
        column = job.input.id or "custom_id"
        raise JobError(f"{second}: {column} {name!r} is already used at {first}; it must be unique")
    return list(namer.columns)


class _Namer:
    """Gives each row its id, and says whether that must be unique."""

    def __init__(self, id_column: str | None) -> None:
        self.columns: dict[str, None] = {}
        self._asked = id_column
        self._names: tuple[str, ...] | None = None
        self._id_columns: list[tuple[str, bool]] = []

    def name(self, row: Row) -> tuple[str, bool, Row]:
        if (names := tuple(row.columns)) != self._names:  # most files have one set of columns
            self._names = names
            self.columns.update(dict.fromkeys(names))
            wanted = [self._asked] if self._asked else ["custom_id", "id"]
            found = ((values.find_column(names, name), name) for name in wanted)
            self._id_columns = [(key, bool(self._asked) or n != "id") for key, n in found if key]
        for column, is_key in self._id_columns:
            if (value := row.columns[column]) is not None and value != "":
                return _as_id(value), is_key, row
        if self._asked and not row.error:
            row = Row(row.columns, row.file, row.line, f"it has no {self._asked} to identify it")
        return (
            keys.row_id({"file": row.file, "line": row.line} if row.error else row.columns),
            False,
            row,
        )


def _as_id(value: object) -> str:
    value = values.plain(value)
    text = value if isinstance(value, str) else values.to_json(value)
    return text.encode(errors="backslashreplace").decode()


def _sketches(plan: Plan, index: Store, tick: Tick) -> Iterator[tuple[int, str]]:
    """The start of each row's first prompt, guessed from the columns that it reads, in order."""
    first = plan.generating[0]
    names = [name for template in first.templates for name in template.reads]
    if first.prompter.from_row:
        names += ["system", *REQUEST_COLUMNS, "body"]
    known = index.facts.get("columns")
    read = [key for name in dict.fromkeys(names) if (key := values.find_column(known, name))]
    for position, columns in index.spool.columns():
        text = "".join([str(columns.get(name, "")) for name in read])
        yield position, text[: _SKETCH * _STRIDE : _STRIDE]
        if position % _TICK_ROWS == 0:
            tick(position)
