"""What is worth saying about a job that is valid."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from pipeline import outputs
from pipeline.feedback.wording import size
from pipeline.inputs.files import is_table
from pipeline.job import Input
from pipeline.records.values import find_column
from pipeline.steps.exports import Export
from pipeline.steps.plan import Plan
from pipeline.steps.scoring import LOW_MASS, Probabilities
from pipeline.store import Store

REPEATED_BYTES = 20 * 1024**2
TELLING_ROWS = 50  # enough to judge a step by, while more are to come


def on_identity(plan: Plan, index: Store) -> str | None:
    spec = plan.context.job.input
    columns = index.facts.columns
    has_id = spec.id or find_column(columns, "id") or find_column(columns, "custom_id")
    sampled = any(step.spec.sampling.temperature for step in plan.model_steps)
    if has_id or not sampled or not (spec.dataset or _begins_with_table(spec, index)):
        return None
    return (
        "Rows have no id, so each is known by all its columns, and editing one would "
        "sample its answers again. Set input.id to a column that identifies a row."
    )


def _begins_with_table(spec: Input, index: Store) -> bool:
    """The row of a document, a workbook or a picture is known again without an id."""
    return bool(spec.path) and is_table(Path(index.spool.row(1).file))


def on_repeated_columns(plan: Plan, index: Store) -> str | None:
    repeated = index.outcomes.repeated()
    return _together(_on_repeats_in(export, repeated) for export in plan.exports)


def _on_repeats_in(export: Export, repeated: Counter[str]) -> str | None:
    output = export.spec
    names = list(repeated) if output.writes_rows else []
    if output.columns is not None:
        picked = output.computed_columns.values() or output.columns
        names = [key for name in picked if (key := find_column(repeated, name))]
    if (total := sum(repeated[name] for name in names)) < REPEATED_BYTES:
        return None
    return export.about(
        f"Each piece of a split row repeats the whole of {', '.join(names)}, which adds about "
        f"{size(total)} to the output. List the columns that you want in output.columns."
    )


def on_low_mass(plan: Plan, is_final: bool) -> Iterator[str]:
    for step in plan.generating:
        if not isinstance(step, Probabilities) or (step.rows < TELLING_ROWS and not is_final):
            continue
        if 2 * step.low_mass_rows > step.rows:
            prefill = "" if step.model.url else "begin the answer in a last assistant message, "
            yield (
                f"{step.where()}: the model is not answering the question. In most rows, the "
                f"choices together have under {LOW_MASS:.0%} of its probability "
                f"(_meta.{step.name}.mass), so a label may be a guess. List the choices in the "
                f"prompt and ask for one of them alone, {prefill}or use a larger model."
            )


def on_small_splits(plan: Plan, index: Store) -> str | None:
    """From the shares alone. Writing the dataset tells the exact sizes."""
    job = plan.context.job
    if any(step.spec.images for step in plan.generating):  # mlx-vlm's batch is one line
        return None
    most = len(index.spool) * plan.weights[0] if plan.final_weights else None
    rows = min(filter(None, [most, job.total_target]), default=0)
    return _together(_on_splits_of(export, rows) for export in plan.exports)


def _on_splits_of(export: Export, rows: int) -> str | None:
    output = export.spec
    if not rows or output.where or output.each_turn:  # or else its lines cannot be foreseen
        return None
    valid, test = (output.split.valid, output.split.test) if output.split else (0, 0)
    shares = {"train": 1 - valid - test, "valid": valid, "test": test}
    sizes = {name: round(rows * share) for name, share in shares.items()}
    return next(map(export.about, outputs.on_small_splits(output, sizes, "will have about")), None)


def _together(notices: Iterable[str | None]) -> str | None:
    return "\n".join(filter(None, notices)) or None
