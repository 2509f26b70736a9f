"""The SQLite checkpoint: answers by key, and an index of the rows that can be rebuilt from them."""

from pipeline.store.answers import Answers
from pipeline.store.database import is_damage
from pipeline.store.failures import explain, explained
from pipeline.store.ledgers import Candidate
from pipeline.store.outcomes import Count, Entry, Outcome, Status
from pipeline.store.salvage import salvage
from pipeline.store.spool import Queued
from pipeline.store.store import CHECKPOINT, Store, reading, scratch, writing
from pipeline.store.writer import is_live, locked

__all__ = [
    "CHECKPOINT",
    "Answers",
    "Candidate",
    "Count",
    "Entry",
    "Outcome",
    "Queued",
    "Status",
    "Store",
    "explain",
    "explained",
    "is_damage",
    "is_live",
    "locked",
    "reading",
    "salvage",
    "scratch",
    "writing",
]
