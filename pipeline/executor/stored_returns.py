"""Which stored result of the user's code still holds.

Beside a result is what it rests on and its key does not cover. One with nothing beside it, as in
format 1, holds for as long as its key does.
"""

from __future__ import annotations

from pathlib import Path

from pipeline.records import keys
from pipeline.records.invocations import Embed, Invocation, Returned
from pipeline.store import Answers, Facts, StoredRecord
from pipeline.usercode.modules import file_hash
from pipeline.usercode.pool import DEFAULT_TIMEOUT


class StoredReturns:
    """Many results rest on the same modules, so each names one record that lists them."""

    def __init__(self, answers: Answers, facts: Facts) -> None:
        self._answers, self._facts = answers, facts
        self._unchanged: dict[str, bool] = {}  # by the key of a list of modules

    def find(self, call: Invocation) -> Returned | None:
        record, code = self._answers.get(call.key), call.code
        if record is None or record.get("live", code.live_version) != code.live_version:
            return None
        if "timed_out" in record and (code.timeout or DEFAULT_TIMEOUT) > record["timed_out"]:
            return None
        if listing := record.get("modules"):
            if listing not in self._unchanged:
                self._note(listing, are_unchanged(self._answers, listing, code.folder))
            if not self._unchanged[listing]:
                return None
        return Returned(call.key, record.get("value"), record.get("error"))

    def save(self, call: Invocation, result: Returned) -> None:
        if isinstance(call, Embed) and result.error is not None:
            return  # any text has a vector, so the fault is the model's or the machine's
        listing = keys.digest(sorted(result.modules.items())) if result.modules else None
        if listing and not self._unchanged.get(listing):
            self._answers.put(listing, {"files": result.modules})
            self._note(listing, True)
        record: StoredRecord = {
            "value": result.value,
            "error": result.error,
            "timed_out": result.timed_out,
            "live": call.code.live_version,
            "modules": listing,
            "row": call.row,
        }
        self._answers.put(call.key, {k: v for k, v in record.items() if v is not None})

    def _note(self, listing: str, unchanged: bool) -> None:
        self._unchanged[listing] = unchanged
        if unchanged:  # the index now rests on these files too
            self._facts.modules = sorted({listing, *self._facts.modules})


def are_unchanged(answers: Answers, listing: str, folder: Path) -> bool:
    if not (record := answers.get(listing)):
        return False
    return all(file_hash(folder / name) == known for name, known in record["files"].items())
