"""Word files, by anydoc. It accepts tracked changes, and leaves out comments and page headers.

anydoc reads plain runs, lists, tables and equations well, but passes over much else. So it is given
a copy of the file in which the rest has been rewritten as those.
"""

import io
import re
from collections.abc import Iterator
from pathlib import Path
from zipfile import ZipFile

import anydoc
from lxml import etree

from pipeline.documents import markdown
from pipeline.documents.parts import Omission, Page, Part, Rejected, Task
from pipeline.documents.readers.office.package import Element, Member, opened, remove, tag
from pipeline.documents.readers.office.runs import UNKNOWN_SYMBOL, has_unknown_symbol
from pipeline.documents.readers.word.drawings import rewrite_drawings
from pipeline.documents.readers.word.fields import rewrite_fields
from pipeline.documents.readers.word.runs import UNDERSCORE, Styles, rewrite_runs

_BOOKMARK = re.compile(r'<a id="[^"]*"></a>')
_INNER_LINK = re.compile(r"\[((?:[^][\\]|\\.)*)\]\(#[^()\s]*\)")
_DAMAGED = "its XML is damaged, so some text may be missing; save it again in Word"
_INSERTED_FILE = "a file that is inserted in it is left out; save it again in Word to merge them"


def read(task: Task) -> Iterator[Part]:
    content, omissions = _rewritten(task.path)
    try:
        text = anydoc.to_markdown_bytes(content, "docx")
    except anydoc.ResourceLimitError as error:
        raise Rejected(f"too large to unpack: {error}") from None
    text = _INNER_LINK.sub(r"\1", _BOOKMARK.sub("", text)).replace(UNDERSCORE, "_")
    text = markdown.tidy(text)
    if omissions and not text:
        raise Rejected(omissions[0])
    if has_unknown_symbol(text):
        yield Omission(None, UNKNOWN_SYMBOL)
    for omission in dict.fromkeys(omissions):
        yield Omission(None, omission)
    yield Page(None, text)


def _rewritten(path: Path) -> tuple[bytes, list[str]]:
    """The trees are freed on return, before anydoc builds its own."""
    with opened(path, "word/document.xml", recover=True) as document:
        copy = _Copy(document)
        return copy.archive(), copy.omissions


class _Copy:
    def __init__(self, document: Member) -> None:
        self._package = document.package
        self._contents: dict[str, bytes] = {}
        self.omissions: list[str] = []
        styles = document.related("styles")
        self._styles = Styles(styles)
        for member in filter(None, [styles, document.related("numbering")]):
            self._contents[member.name] = member.content
        self._rewrite(document)
        for kind in "footnote", "endnote":
            if notes := document.related(f"{kind}s"):
                _drop_unmarked_notes(notes.xml, document.xml, kind)
                if len(notes.xml):
                    self._rewrite(notes)
        if self._package.was_recovered:
            self.omissions.append(_DAMAGED)

    def archive(self) -> bytes:
        source = self._package.archive
        file = io.BytesIO()
        with ZipFile(file, "w") as archive:
            for name in dict.fromkeys(source.namelist()):
                if name in self._contents:
                    archive.writestr(name, self._contents[name])
                elif name.endswith(".rels"):
                    archive.writestr(name, source.read(name))
                elif not name.endswith(".xml"):
                    archive.writestr(name, b"")  # of a picture, only its presence counts
        return file.getvalue()

    def _rewrite(self, member: Member) -> None:
        root = member.xml
        remove(_deleted(root))
        self.omissions += rewrite_fields(root)
        rewrite_runs(root, self._styles)
        self.omissions += rewrite_drawings(member, self._contents)
        if next(root.iter(tag("w:altChunk"), tag("w:subDoc")), None) is not None:
            self.omissions.append(_INSERTED_FILE)
        self._contents[member.name] = etree.tostring(root, encoding="utf-8")


def _deleted(root: Element) -> Iterator[Element]:
    """Yields what tracked changes delete, so that no note or omission comes from there."""
    for change in root.iter(tag("w:del"), tag("w:moveFrom")):
        parent = change.getparent()
        if parent.tag == tag("w:trPr"):
            yield parent.getparent()
        elif len(change):
            yield change


def _drop_unmarked_notes(notes: Element, document: Element, kind: str) -> None:
    """A note is not shown if its mark is hidden or deleted."""
    marked = {mark.get(tag("w:id")) for mark in document.iter(tag(f"w:{kind}Reference"))}
    remove(note for note in notes if note.get(tag("w:id")) not in marked)
