"""Finished rows as a dataset: shaped, split, sharded and written whole or not at all."""

from pipeline.outputs.card import public_job
from pipeline.outputs.lines import DatasetInfo, OutputRow, find_examples
from pipeline.outputs.manifest import (
    MANIFEST,
    note_versions,
    versions_by_content,
    versions_by_name,
    written_outputs,
)
from pipeline.outputs.replacing import Written, check_output, write_output
from pipeline.outputs.trainers import on_pairs_as_text, on_small_splits
from pipeline.outputs.writers import file_names_of

__all__ = [
    "MANIFEST",
    "DatasetInfo",
    "OutputRow",
    "Written",
    "check_output",
    "file_names_of",
    "find_examples",
    "note_versions",
    "on_pairs_as_text",
    "on_small_splits",
    "public_job",
    "versions_by_content",
    "versions_by_name",
    "write_output",
    "written_outputs",
]
