"""`--redo` and `--fresh` for one run: which rows they reach, and undoing them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from pipeline import store
from pipeline.feedback.errors import JobError
from pipeline.feedback.notices import Tell
from pipeline.feedback.wording import count
from pipeline.runner.survey import survey
from pipeline.runner.walk import Walk
from pipeline.steps import Item, Plan
from pipeline.steps.item import Route
from pipeline.store.database import COMPANIONS
from pipeline.store.redos import Reach, Redo, Redos
from pipeline.templates import Condition, RenderError

BEFORE_FRESH = "before-fresh.sqlite"  # where format 2 kept what `--fresh` set aside

Calls = list[tuple[str, str, str]]  # each with its step and its row


@dataclass(frozen=True)
class RunFlags:
    """What one command asks for, beyond the job."""

    fresh: bool = False
    undo_fresh: bool = False
    retry_failed: bool = False
    redo: tuple[str, ...] = ()
    undo_redo: tuple[str, ...] = ()
    where: str | None = None
    limited: bool = False  # by the command, so a larger dataset is not to be replaced

    @property
    def asks_anew(self) -> bool:
        return self.fresh or bool(self.redo)

    @property
    def renews_models(self) -> bool:
        """A model's revision and the job's date are those of all its rows."""
        return self.fresh and not self.limited and self.where is None

    def check(self) -> None:
        if self.where is not None and not self.asks_anew:
            raise JobError("--where chooses the rows to ask anew, so give --redo STEP or --fresh")

    def after_undoing(self) -> RunFlags:
        return replace(self, undo_fresh=False, undo_redo=())

    def after_asking(self) -> RunFlags:
        return replace(self, fresh=False, redo=(), where=None)

    def spent_since(self, asked: RunFlags) -> list[str]:
        """Those that have acted, and would act again."""
        once = ("fresh", "redo", "where", "undo_fresh", "undo_redo")
        return [name for name in once if getattr(asked, name) and not getattr(self, name)]


def undo(flags: RunFlags, redos: Redos, checkpoint: store.Store, folder: Path, tell: Tell) -> None:
    undone = []
    for step in dict.fromkeys(flags.undo_redo):
        if not (last := redos.last_of(step)):
            raise JobError(f"--undo-redo {step}: no step of this name has a --redo to undo")
        undone += last
    fresh = redos.last_fresh() if flags.undo_fresh else []
    if flags.undo_fresh and not fresh:
        _bring_back_format_2(folder, checkpoint, redos)
    for redo in fresh:
        if redo.pins_before is not None:
            checkpoint.answers.restore_pins(redo.pins_before)
            checkpoint.facts.date = redo.date_before
    redos.undo([*undone, *fresh])  # which also saves what the log has learnt of the job
    checkpoint.commit()
    if flags.undo_fresh:
        tell("Brought back the answers from before the last --fresh.")
    for step in flags.undo_redo:
        tell(f"Brought back the answers from before the last --redo {step}.")


def _bring_back_format_2(folder: Path, checkpoint: store.Store, redos: Redos) -> None:
    if not (folder / BEFORE_FRESH).exists():
        raise JobError("--undo-fresh: there is no --fresh to undo")
    with store.reading(folder, BEFORE_FRESH) as before:
        counts, _ = before.answers.redos_of_format_2()
        redos.go_back_to(counts)
        checkpoint.answers.merge(before.answers)
    checkpoint.facts.job = None
    checkpoint.commit()
    for suffix in ("", *COMPANIONS):
        (folder / f"{BEFORE_FRESH}{suffix}").unlink(missing_ok=True)


def check_steps(plan: Plan, flags: RunFlags) -> None:
    known = _calling_steps(plan)
    for name in flags.redo:
        if name not in known:
            raise JobError(
                f"--redo {name}: no step of this name has stored results; "
                f"those that do are: {', '.join(known) or 'none'}"
            )


def calls_where(walk: Walk, flags: RunFlags, attend: Callable[[], object], tell: Tell) -> Calls:
    """The calls that led to the finished rows for which `--where` is true."""
    assert flags.where is not None
    test = Condition(flags.where, "--where")
    walk.plan.check_reads(test)
    calls = defaultdict[int, list[tuple[Route, str, str, str]]](list)  # by input row
    chosen = defaultdict[int, list[Route]](list)
    faults: list[str] = []

    def note_call(step: str, item: Item, call: str) -> None:
        if flags.fresh or step in flags.redo:
            calls[item.position].append((item.route, step, item.row_name, call))

    def choose(item: Item) -> None:
        if item.status not in ("kept", "filtered", "failed"):
            return
        try:
            if test.evaluate(item):
                chosen[item.position].append(item.route)
        except RenderError as error:
            if item.status == "kept":  # another may have ended before it had the column
                faults.append(f"row {item.id}: {error}")

    walk.plan.context.on_call = note_call
    walk.recorder.on_end = choose
    survey(walk, attend)
    if faults:
        raise JobError(f"--where cannot be evaluated for {faults[0]}")
    tell(f"--where is true for {count(sum(map(len, chosen.values())), 'finished row')}.")
    found: Calls = []
    for position, routes in chosen.items():
        found += _leading_to(routes, calls[position])
    return found


def _leading_to(
    routes: list[Route], calls: list[tuple[Route, str, str, str]]
) -> Iterator[tuple[str, str, str]]:
    """A call is behind a row unless, at some split, it went to another sample or piece. A split
    that `collect` has closed is not in the row's route, so the row has all its pieces' calls."""
    by_splits = defaultdict[frozenset[int], list[Route]](list)
    for route in routes:
        by_splits[frozenset(split for split, _ in route)].append(route)
    shortened: dict[tuple[frozenset[int], frozenset[int]], set[Route]] = {}
    for route, step, row, call in calls:
        own = frozenset(split for split, _ in route)
        for theirs, alike in by_splits.items():
            if (own, theirs) not in shortened:
                shortened[own, theirs] = {_within(each, own) for each in alike}
            if _within(route, theirs) in shortened[own, theirs]:
                yield step, row, call
                break


def _within(route: Route, splits: frozenset[int]) -> Route:
    return tuple(turn for turn in route if turn[0] in splits)


def ask_anew(plan: Plan, flags: RunFlags, calls: Calls) -> str:
    """Returns what the user should be told."""
    context = plan.context
    spool = context.index.spool
    reach: Reach = "all"
    if flags.where is not None:
        reach = "marked calls"
    elif plan.is_cut_by_limit:
        reach = "marked rows"
    is_trial = flags.where is not None or (flags.limited and reach != "all")
    redos = [Redo("redo", step, reach, is_trial) for step in dict.fromkeys(flags.redo)]
    if flags.fresh:
        redos = _fresh(plan, flags, Redo("fresh", None, reach, is_trial))
    context.redos.add(redos, spool.names() if reach == "marked rows" else (), calls)
    rows = {
        "all": "every row",
        "marked rows": f"the first {count(len(spool), 'row')}",
        "marked calls": "those rows",
    }[reach]
    what = "every step" if flags.fresh else " and ".join(flags.redo)
    back = "--undo-fresh" if flags.fresh else f"--undo-redo {flags.redo[0]}"
    return f"Asking {what} anew for {rows}. {back} brings back the answers from before."


def _fresh(plan: Plan, flags: RunFlags, redo: Redo) -> list[Redo]:
    context = plan.context
    if context.answers.author:  # other calls' answers must stay, so this one redoes each step
        steps = _calling_steps(plan)
        return [Redo("fresh", step, redo.reach, redo.is_trial) for step in steps]
    if flags.renews_models:
        redo.pins_before = context.answers.take_pins()
        redo.date_before = context.index.pin_date()
        context.index.pin_date(anew=True)
    return [redo]


def _calling_steps(plan: Plan) -> list[str]:
    return list(dict.fromkeys(step.label for step in plan.steps if step.calls))
