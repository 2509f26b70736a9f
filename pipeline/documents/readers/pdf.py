"""PDF files, by LiteParse, which finds columns, headings and tables in what PDFium reads."""

import re
import sys
from collections.abc import Iterator

from liteparse import LiteParse, ParsedPage, ParseError

from pipeline.documents.parts import ENCRYPTED, Omission, Page, Part, Rejected, Task
from pipeline.documents.readers.pdf_blocks import blocks_of, text_of
from pipeline.documents.readers.running_headers import remove_running_headers
from pipeline.system.encoding import is_text

_BATCH_PAGES = range(40, 61)  # so many are in memory at once
_STAMP = 40  # characters. A scanner may add so many to a page's picture
_LEGIBLE = 0.1  # of a page's text. Formulas and code are often taken for garbled
_SCANNED = "scanned, or only a picture"
_GARBLED = "in a font that does not say which letters it draws"


def read(task: Task) -> Iterator[Part]:
    has_text, first_cause = False, None
    for pages in _batches(task):
        for page, text in zip(pages, _texts(pages), strict=True):
            if cause := _why_unreadable(page, text):
                first_cause = first_cause or cause
                message = f"left out, like any page that is {cause}; put it through OCR"
                yield Omission(page.page_num, message)
            elif text:
                has_text = True
                yield Page(page.page_num, text)
    if first_cause and not has_text:
        raise Rejected(f"{first_cause}: it has no text to extract; put it through OCR first")


def _batches(task: Task) -> Iterator[list[ParsedPage]]:
    parser = LiteParse(
        output_format="markdown",
        ocr_enabled=False,
        image_mode="off",
        extract_links=False,
        extract_blocks=True,
        include_complexity=True,
        extract_content_bounds=True,
        max_pages=sys.maxsize,
        # Its own rule ignores digits, and so drops "Invoice 1014" from the top of a page.
        keep_headers_footers=True,
    )
    # The library reads a path as it needs to, but takes only one that is text and ends in .pdf.
    source = (
        task.path
        if is_text(str(task.path)) and task.path.suffix.lower() == ".pdf"
        else task.path.read_bytes()
    )
    try:
        total = LiteParse(ocr_enabled=False, max_pages=1).parse(source).total_pages
        # Running headers are found within a batch, so the last should be as full as can be.
        size = max(_BATCH_PAGES, key=lambda size: (total - 1) % size)
        for batch in parser.parse_batches(source, size):
            yield batch.result.pages
    except ParseError as error:
        if re.search("password|security", str(error), re.IGNORECASE):
            raise Rejected(ENCRYPTED) from None
        raise


def _texts(pages: list[ParsedPage]) -> list[str]:
    blocks = [blocks_of(page) for page in pages]
    remove_running_headers(pages, blocks)
    texts = list(map(text_of, pages, blocks))
    # If there is nothing but what repeats, that is the content.
    return texts if any(texts) else [text_of(page, blocks_of(page)) for page in pages]


def _why_unreadable(page: ParsedPage, text: str) -> str | None:
    signs = page.complexity
    assert signs
    if signs.is_garbled and signs.text_length < len("".join(page.text.split())) * _LEGIBLE:
        return _GARBLED
    is_stamped_picture = signs.full_page_image and len(text) < _STAMP
    is_drawn_on = signs.image_block_count or (page.content_bounds and not page.text_items)
    return _SCANNED if is_stamped_picture or (is_drawn_on and not text) else None
