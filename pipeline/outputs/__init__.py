"""Finished rows as a dataset: shaped, split, sharded and written whole or not at all."""

from pipeline.outputs.chat import find_examples
from pipeline.outputs.contents import DatasetInfo, OutputRow
from pipeline.outputs.dataset import Written, check_output, file_names_of, write_output
from pipeline.outputs.manifest import (
    MANIFEST,
    note_versions,
    versions_by_content,
    versions_by_name,
    written_outputs,
)
from pipeline.outputs.pairs import on_pairs_as_text
from pipeline.outputs.public_job import public_job
from pipeline.outputs.trainers import on_small_splits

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
