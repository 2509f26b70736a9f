"""`--redo` and `--fresh` for one run: which rows they reach, and undoing them."""

from __future__ import annotations

from dataclasses import dataclass, replace
from pathlib import Path

from pipeline import store
from pipeline.feedback.errors import JobError, Tell
from pipeline.feedback.wording import count
from pipeline.job import Job
from pipeline.steps.plan import Plan
from pipeline.store.database import COMPANIONS
from pipeline.store.redos import AskedCall, Flag, Reach, Redo, Redos

BEFORE_FRESH = "before-fresh.sqlite"  # where format 2 kept what `--fresh` set aside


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

    def renews_models(self, job: Job) -> bool:
        """A model's revision and the job's date are those of all its rows."""
        return self.fresh and self.where is None and job.input.limit is None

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
        _bring_back_format_2(folder, checkpoint, redos, tell)
    for redo in fresh:
        if redo.pins_before is not None:
            checkpoint.answers.restore_pins(redo.pins_before)
            checkpoint.facts.date = redo.date_before
    if undone or fresh:
        redos.undo([*undone, *fresh])
    checkpoint.commit()
    if flags.undo_fresh:
        tell("Brought back the answers from before the last --fresh.")
    for step in flags.undo_redo:
        tell(f"Brought back the answers from before the last --redo {step}.")


def _bring_back_format_2(folder: Path, checkpoint: store.Store, redos: Redos, tell: Tell) -> None:
    if not (folder / BEFORE_FRESH).exists():
        raise JobError("--undo-fresh: there is no --fresh to undo")
    if store.find_damage(folder / BEFORE_FRESH):
        saved = store.salvage(folder / BEFORE_FRESH)
        tell(f"{BEFORE_FRESH} was damaged. {count(saved.answers, 'answer')} could be read from it.")
    with store.reading(folder, BEFORE_FRESH) as before:
        counts, _ = before.answers.redos_of_format_2()
        redos.go_back_to(counts)
        checkpoint.answers.merge(before.answers)
    checkpoint.facts.job = None
    checkpoint.commit()
    for suffix in ("", *COMPANIONS):
        (folder / f"{BEFORE_FRESH}{suffix}").unlink(missing_ok=True)


def check_steps(plan: Plan, flags: RunFlags) -> None:
    known = calling_steps(plan)
    for name in flags.redo:
        if name not in known:
            raise JobError(
                f"--redo {name}: no step of this name has stored results; "
                f"those that do are: {', '.join(known) or 'none'}"
            )


def ask_anew(plan: Plan, flags: RunFlags, calls: list[AskedCall]) -> str:
    """Returns what the user should be told."""
    context = plan.context
    spool = context.index.spool
    reach: Reach = "all"
    if flags.where is not None:
        reach = "marked calls"
    elif plan.is_cut_by_limit:
        reach = "marked rows"
    if reach == "marked calls" and not calls:
        return "Nothing is asked anew."
    leaves_some = reach != "all"
    if reach == "marked rows":
        leaves_some = not set(spool.names()).issuperset(context.answers.rows_answered())
    steps: list[tuple[Flag, str | None]] = [("redo", step) for step in dict.fromkeys(flags.redo)]
    if flags.fresh and context.answers.author:  # a call in the cache redoes each of its steps
        steps = [("fresh", step) for step in calling_steps(plan)]
    elif flags.fresh:
        steps.insert(0, ("fresh", None))
    redos = [Redo(flag, step, reach, leaves_some) for flag, step in steps]
    if flags.renews_models(context.job) and not context.answers.author:
        redos[0].pins_before = context.answers.take_pins()
        redos[0].date_before = context.index.pin_date()
        context.index.pin_date(anew=True)
    context.redos.add(redos, spool.names() if reach == "marked rows" else (), calls)
    rows = {
        "all": "every row",
        "marked rows": f"the first {count(len(spool), 'row')}",
        "marked calls": "those rows",
    }[reach]
    what = "every step" if flags.fresh else " and ".join(flags.redo)
    back = "--undo-fresh" if flags.fresh else f"--undo-redo {flags.redo[0]}"
    return f"Asking {what} anew for {rows}. {back} brings back the answers from before."


def calling_steps(plan: Plan) -> list[str]:
    return list(dict.fromkeys(step.label for step in plan.steps if step.calls))
