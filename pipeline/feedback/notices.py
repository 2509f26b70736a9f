"""Warnings, which many rows may give rise to and the user should read once."""

from __future__ import annotations

import logging
from collections.abc import Callable

Tell = Callable[[str], None]

# What the engine is doing during a long wait. Unlike a warning, it reaches the user before the wait
# ends, and tells the supervisor that the wait is no hang.
waiting = logging.getLogger("pipeline.notice")


def once_each(tell: Tell, most: int | None = 100) -> Tell:
    """Drops repeats. `most` bounds the different texts, in case each quotes its row."""
    told: set[str] = set()

    def once(text: str) -> None:
        if text not in told and len(told) != most:
            told.add(text)
            tell(text)
            if len(told) == most:
                tell("Further warnings about rows are not shown.")

    return once
