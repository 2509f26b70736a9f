"""Finished rows as a dataset: shaped, split, sharded and written whole or not at all."""

from pipeline.outputs.chat import find_examples
from pipeline.outputs.contents import DatasetInfo, OutputRow
from pipeline.outputs.dataset import Written, check_output, write_output
from pipeline.outputs.manifest import MANIFEST, written_outputs
from pipeline.outputs.pairs import on_pairs_as_text
from pipeline.outputs.public_job import public_job
from pipeline.outputs.trainers import on_small_splits

__all__ = [
    "MANIFEST",
    "DatasetInfo",
    "OutputRow",
    "Written",
    "check_output",
    "find_examples",
    "on_pairs_as_text",
    "on_small_splits",
    "public_job",
    "write_output",
    "written_outputs",
]
