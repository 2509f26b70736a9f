"""Word files, by anydoc. It accepts tracked changes, and leaves out comments and page headers."""

import re
from collections.abc import Iterator

import anydoc

from pipeline.documents import archives, markdown
from pipeline.documents.parts import Page, Part, Rejected, Task

_BOOKMARK = re.compile(r'<a id="[^"]*"></a>')
_INNER_LINK = re.compile(r"\[((?:[^][\\]|\\.)*)\]\(#[^()\s]*\)")


def read(task: Task) -> Iterator[Part]:
    archives.check(task.path)
    try:
        text = anydoc.to_markdown_bytes(task.path.read_bytes(), "docx")
    except anydoc.ResourceLimitError as error:
        raise Rejected(f"too large to unpack: {error}") from None
    yield Page(None, markdown.tidy(_INNER_LINK.sub(r"\1", _BOOKMARK.sub("", text))))
