"""`--fresh` sets a job's answers aside, and `--undo-fresh` brings them back."""

from __future__ import annotations

from pathlib import Path

from pipeline import store
from pipeline.feedback.errors import JobError
from pipeline.store.database import COMPANIONS

BEFORE = "before-fresh.sqlite"


def set_aside(folder: Path, checkpoint: store.Store) -> int:
    """Returns how many. They replace those that the last `--fresh` set aside."""
    if count := len(checkpoint.answers):
        store.copy_answers(checkpoint.answers, folder / BEFORE)
        checkpoint.answers.clear()
        checkpoint.compact()
    return count


def bring_back(folder: Path, checkpoint: store.Store) -> int:
    """Returns how many. They win over any that were made since."""
    if not (folder / BEFORE).exists():
        raise JobError(f"--undo-fresh: no answers are set aside in {folder}")
    with store.reading(folder, BEFORE) as before:
        checkpoint.answers.merge(before.answers)
        count = len(before.answers)
    checkpoint.facts.job = None
    checkpoint.commit()
    for suffix in ("", *COMPANIONS):
        (folder / f"{BEFORE}{suffix}").unlink(missing_ok=True)
    return count
