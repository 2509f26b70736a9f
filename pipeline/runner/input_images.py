"""What the index keeps of the images in an input's rows. A text job's rows stay as they are."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace

from pipeline.images.files import Unusable
from pipeline.images.finding import Finder
from pipeline.images.held import with_leaves
from pipeline.images.kinds import has_image_suffix
from pipeline.images.parts import references_in
from pipeline.records import Image, Row
from pipeline.records.values import Columns
from pipeline.steps.base import Context
from pipeline.store.row_names import content_of


class InputImages:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._shows_images = context.job.shows_images
        self._reads_messages = context.job.reads_messages

    def by_reference(self, row: Row) -> Row:
        """The row with references in place of its images' bytes."""
        if not self._may_show(row):
            return row
        finder = self._context.image_finder(row.file)
        columns = {name: finder.by_reference(value) for name, value in row.columns.items()}
        return replace(row, columns=columns)

    def trace_of(self, row: Row) -> str | None:
        """A hash that stays the same when a file that the row names is renamed, in the row too."""
        if not self._may_show(row) or isinstance(row.columns.get("image"), Image):
            return None
        finder = self._context.image_finder(row.file)
        columns = with_leaves(row.columns, lambda leaf: _images_if_path(leaf, finder))
        return None if columns == row.columns else content_of(columns)

    def _may_show(self, row: Row) -> bool:
        return self._shows_images or (self._reads_messages and _has_image_parts(row.columns))


def _has_image_parts(columns: Columns) -> bool:
    body = columns.get("body")  # of a Batch request
    request = body if isinstance(body, dict) else columns
    for name in ("messages", "prompt", "conversations", "input"):
        messages = request.get(name)
        if isinstance(messages, list) and any(map(references_in, messages)):
            return True
    return False


def _images_if_path(value: object, finder: Finder) -> object:
    if isinstance(value, str) and has_image_suffix(value):
        with suppress(Unusable):
            return finder.find(value)
    return value
