"""Rows from image files: one for a picture, or for each page of a TIFF."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from pipeline.images.files import Unusable
from pipeline.inputs.reading import Entry, Options, Unreadable
from pipeline.records.values import Columns, find_column

# The columns of a `metadata.jsonl` that name images, and what `datasets` calls those images.
_IMAGE_COLUMNS = {"file_name": "image", "file_names": "images"}


def read(path: Path, name: str, options: Options) -> Iterator[Entry]:
    """`name` is the rows' `path`. A page's number stands for its line."""
    try:
        pages = options.extractions.known_images.pages(path, name)
    except Unusable as error:
        raise Unreadable(str(error).removeprefix(f"{name}: ")) from None
    for number, image in enumerate(pages, 1):
        columns: Columns = {"image": image, "path": name}
        if len(pages) > 1:
            columns["page"] = number
        elif options.pages:
            columns["page"] = None
        if options.images:  # so that one job can read pictures and documents
            columns["text"] = None
        yield number, columns


def with_image_column(entry: Entry) -> Entry:
    """A row of a folder's metadata, with the path of its picture as `image`."""
    line, row = entry
    if not isinstance(row, dict):
        return entry
    added = {}
    for given, name in _IMAGE_COLUMNS.items():
        if column := find_column(row, given):
            added[name] = row[column]
    return line, added | row
