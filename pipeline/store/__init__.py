"""The SQLite checkpoint: answers by key, and an index of the rows that can be rebuilt from them."""

from pipeline.store.answers import Answers, StoredRecord
from pipeline.store.database import CHECKPOINT, is_damage, is_live, locked, upgrade_notices
from pipeline.store.facts import Facts
from pipeline.store.ledgers import OTHERS, UNDECIDED, Member, Verdict, Verdicts
from pipeline.store.outcomes import LARGE_BYTES, Count, NewOutcome, Outcome, Parent, Status
from pipeline.store.salvage import Salvaged, explain, explained, find_damage, salvage
from pipeline.store.seen import NearPair
from pipeline.store.spool import Queued, row_name
from pipeline.store.store import (
    Store,
    copy_answers,
    glancing,
    reading,
    scratch,
    writing,
)

__all__ = [
    "CHECKPOINT",
    "LARGE_BYTES",
    "OTHERS",
    "UNDECIDED",
    "Answers",
    "Count",
    "Facts",
    "Member",
    "NearPair",
    "NewOutcome",
    "Outcome",
    "Parent",
    "Queued",
    "Salvaged",
    "Status",
    "Store",
    "StoredRecord",
    "Verdict",
    "Verdicts",
    "copy_answers",
    "explain",
    "explained",
    "find_damage",
    "glancing",
    "is_damage",
    "is_live",
    "locked",
    "reading",
    "row_name",
    "salvage",
    "scratch",
    "upgrade_notices",
    "writing",
]
