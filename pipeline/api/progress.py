"""A progress bar: a widget in a notebook that has ipywidgets, and a line of text anywhere else."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm.auto import tqdm

from pipeline.feedback.summary import Summary, completion_tokens
from pipeline.feedback.wording import printable
from pipeline.runner.watcher import Watcher


@contextmanager
def progress(quiet: bool) -> Iterator[Watcher]:
    if quiet:
        yield Watcher()
        return
    # Rows finish in bursts, so the time left comes from their mean pace and not their latest.
    with tqdm(total=1, unit="row", smoothing=0) as bar:
        yield _TqdmBar(bar)


class _TqdmBar(Watcher):
    def __init__(self, bar: tqdm) -> None:
        self._bar = bar

    def notice(self, text: str) -> None:
        self._bar.write(printable(text), file=sys.stderr)

    def progress(self, summary: Summary) -> None:
        rows, bar = summary["rows"], self._bar
        total = summary["target"] or sum(rows.values())
        if total != bar.total:  # as when a row is split. Only `reset` resizes the widget.
            began = bar.start_t
            bar.reset(total)
            bar.start_t = began
        bar.n = rows["kept"] if summary["target"] else total - rows["pending"]
        if not summary["requests"]["generated"]:
            bar.initial = bar.n  # rows that were stored say nothing of the pace
        bar.set_postfix_str(", ".join(_remarks(summary)))


def _remarks(summary: Summary) -> Iterator[str]:
    rows, seconds = summary["rows"], summary["seconds"]
    yield from (f"{rows[name]:,} {name}" for name in ("filtered", "failed") if rows[name])
    if seconds["generate"]:
        yield f"{completion_tokens(summary) / seconds['generate']:,.0f} tokens/s"
    elif seconds["load"]:
        yield "loading the model"
