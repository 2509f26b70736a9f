"""run.log, which gets whatever any part of the package logs during a run."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pipeline.feedback.errors import PipelineError
from pipeline.feedback.wording import printable

log = logging.getLogger("pipeline")


class _LogFile(logging.FileHandler):
    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))  # people read it in a terminal

    def handleError(self, record: logging.LogRecord) -> None:
        """A full disk is reported once, by the checkpoint, and not for each line of the log."""


@contextmanager
def logged(folder: Path) -> Iterator[None]:
    handler = _LogFile(folder / "run.log", encoding="utf-8")
    level = log.level
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        yield
    except KeyboardInterrupt as interrupt:
        log.info("Interrupted: %s", interrupt)
        raise
    except Exception as error:
        log.error("Failed: %s", error, exc_info=not isinstance(error, PipelineError))
        raise
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        with suppress(OSError):
            handler.close()
