"""Finished rows as a dataset: shaped, split, sharded and written whole or not at all."""

from pipeline.outputs.dataset import Written, check_output, write_output
from pipeline.outputs.ledger import LEDGER, written_outputs
from pipeline.outputs.replacing import atomic_file
from pipeline.outputs.shapes import DatasetInfo, Record

__all__ = [
    "LEDGER",
    "DatasetInfo",
    "Record",
    "Written",
    "atomic_file",
    "check_output",
    "write_output",
    "written_outputs",
]
