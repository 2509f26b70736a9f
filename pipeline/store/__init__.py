"""The SQLite checkpoint: answers by key, and an index of the rows that can be rebuilt from them."""

from pipeline.store.answers import Answers, StoredRecord
from pipeline.store.database import is_damage
from pipeline.store.failures import explain, explained
from pipeline.store.ledgers import OTHERS, UNDECIDED, Member, Verdict, Verdicts
from pipeline.store.outcomes import LARGE_BYTES, Count, Entry, Outcome, Parent, Status
from pipeline.store.salvage import salvage
from pipeline.store.seen import NearPair
from pipeline.store.spool import Facts, Queued, row_name
from pipeline.store.store import CHECKPOINT, Store, copy_answers, reading, scratch, writing
from pipeline.store.writer import is_live, locked

__all__ = [
    "CHECKPOINT",
    "LARGE_BYTES",
    "OTHERS",
    "UNDECIDED",
    "Answers",
    "Count",
    "Entry",
    "Facts",
    "Member",
    "NearPair",
    "Outcome",
    "Parent",
    "Queued",
    "Status",
    "Store",
    "StoredRecord",
    "Verdict",
    "Verdicts",
    "copy_answers",
    "explain",
    "explained",
    "is_damage",
    "is_live",
    "locked",
    "reading",
    "row_name",
    "salvage",
    "scratch",
    "writing",
]
