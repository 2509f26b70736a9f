"""What is worth saying about a job that is valid."""

from __future__ import annotations

from collections.abc import Iterator

from pipeline import outputs
from pipeline.feedback.wording import size
from pipeline.records.values import find_column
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
    if has_id or not sampled or not (spec.path or spec.dataset):
        return None
    return (
        "Rows have no id, so each is known by all its columns, and editing one would "
        "sample its answers again. Set input.id to a column that identifies a row."
    )


def on_repeated_columns(plan: Plan, index: Store) -> str | None:
    output = plan.context.job.output
    repeated = index.outcomes.repeated()
    names = list(repeated) if output.format in ("jsonl", "parquet") else []
    if output.columns is not None:
        picked = output.computed_columns.values() or output.columns
        names = [key for name in picked if (key := find_column(repeated, name))]
    if (total := sum(repeated[name] for name in names)) < REPEATED_BYTES:
        return None
    return (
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
    most = len(index.spool) * plan.weights[0] if plan.final_weights else None
    rows = min(filter(None, [most, job.total_target]), default=0)
    if not rows or job.output.each_turn:  # whose rows are several lines each
        return None
    valid, test = (split.valid, split.test) if (split := job.output.split) else (0, 0)
    shares = {"train": 1 - valid - test, "valid": valid, "test": test}
    sizes = {name: round(rows * share) for name, share in shares.items()}
    return next(outputs.on_small_splits(job.output, sizes, "will have about"), None)
