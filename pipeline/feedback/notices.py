"""Warnings, which many rows may give rise to and the user should read once."""

from __future__ import annotations

from collections.abc import Callable

Tell = Callable[[str], None]

_MOST = 100  # different ones, in case each quotes its row


def once_each(tell: Tell) -> Tell:
    told: set[str] = set()

    def once(text: str) -> None:
        if text not in told and len(told) < _MOST:
            told.add(text)
            tell(text)

    return once
