"""Finished rows as a dataset: shaped, split, sharded and written whole or not at all."""

from pipeline.outputs.chat import find_examples
from pipeline.outputs.contents import DatasetInfo, OutputRow
from pipeline.outputs.dataset import Written, check_output, write_output
from pipeline.outputs.manifest import MANIFEST, written_outputs
from pipeline.outputs.pairs import choose_shape
from pipeline.outputs.trainers import on_small_splits

__all__ = [
    "MANIFEST",
    "DatasetInfo",
    "OutputRow",
    "Written",
    "check_output",
    "choose_shape",
    "find_examples",
    "on_small_splits",
    "write_output",
    "written_outputs",
]
