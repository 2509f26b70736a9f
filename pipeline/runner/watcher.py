"""How a run tells whoever started it what is happening. The run itself prints nothing."""

from __future__ import annotations

from pipeline.documents.parts import Extracting
from pipeline.feedback.summary import Summary


class Watcher:
    """Progress callbacks, which do nothing by default."""

    def indexing(self, progress: int | Extracting) -> None:
        """So many input rows have been read, or this document is being read."""

    def progress(self, summary: Summary) -> None:
        """This much is committed."""

    def variant(self, number: int, total: int) -> None:
        """What follows is of this variant of a comparison."""

    def writing(self) -> None:
        """The output is being written."""

    def notice(self, text: str) -> None: ...
