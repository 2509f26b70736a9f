"""A dataset on the Hugging Face hub, streamed at one commit."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING

from pipeline.feedback.errors import JobError, PipelineError
from pipeline.inputs.files import choose_split
from pipeline.records.values import Columns

if TYPE_CHECKING:
    import pyarrow as pa
    from datasets import IterableDataset


class HubDataset:
    def __init__(self, name: str, config: str | None, split: str | None) -> None:
        import huggingface_hub

        self._name = name
        self._config = config
        self._split = split
        with self._explained():
            self.revision = huggingface_hub.dataset_info(name, timeout=30).sha

    def entries(self) -> Iterator[tuple[int, Columns | str]]:
        from pipeline.inputs import arrow_rows

        number = 0
        with self._explained():
            tables = self._stream.with_format("arrow").iter(batch_size=arrow_rows.READ_ROWS)
            batches = (batch for table in tables for batch in table.to_batches())
            try:
                for number, content in arrow_rows.entries(batches):
                    yield number, content
            except Exception as error:
                if not number:
                    raise
                raise JobError(
                    f"The dataset {self._name} broke off after row {number:,}: {_cause(error)}"
                ) from None

    def types(self) -> dict[str, pa.DataType]:
        from pipeline.inputs import arrow_rows

        with self._explained():
            features = self._stream.features
        return arrow_rows.declared(features.arrow_schema) if features else {}

    @cached_property
    def _stream(self) -> IterableDataset:
        import datasets

        splits = datasets.load_dataset(
            self._name, self._config, revision=self.revision, streaming=True
        )
        return splits[choose_split(list(splits), self._split, self._name)]

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except PipelineError:
            raise
        except Exception as error:  # the hub, HTTP and each file format raise their own kinds
            cause = _cause(error)
            raise JobError(
                f"The dataset {self._name} is not a folder here, and cannot be read from the hub: "
                f"{cause}\nA private one needs `hf auth login`. To work offline, save it with "
                "`save_to_disk` and give the folder."
            ) from None


def _cause(error: Exception) -> str:
    return " ".join(str(error).split())[:400] or type(error).__name__
