"""A PDF page as the blocks that LiteParse found in it, each with its Markdown and its place."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import groupby

from liteparse import LayoutBlock, LayoutCell, ParsedPage, TextItem
from liteparse.types import AnnotationRect

from pipeline.documents import markdown

_LEAST_COLUMN = 0.35  # of the text's width. Anything narrower is a form's labels or a side note


@dataclass(slots=True)
class TextBlock:
    kind: str
    text: str
    box: AnnotationRect

    @property
    def left(self) -> float:
        return self.box.x

    @property
    def right(self) -> float:
        return self.box.x + self.box.width


def holds(box: AnnotationRect, inner: AnnotationRect | TextItem) -> bool:
    """Whether the other's centre is in the box."""
    x, y = inner.x + inner.width / 2 - box.x, inner.y + inner.height / 2 - box.y
    return 0 <= x <= box.width and 0 <= y <= box.height


def blocks_of(page: ParsedPage) -> list[TextBlock]:
    whole = AnnotationRect(0, 0, page.width, page.height)
    blocks: list[TextBlock] = []
    for block in page.blocks or []:
        # The library takes a header that repeats on each page out of its table, as a paragraph.
        if blocks and block.rows and not any(cell.text for cell in block.rows[0]):
            header = [_refilled(cell, page) for cell in block.rows[0]]
            if (
                " ".join(cell.text for cell in header).split()
                == blocks[-1].text.strip("#*").split()
            ):
                blocks.pop()
                block = replace(block, rows=[header, *block.rows[1:]])
        if text := _markdown(block):
            blocks.append(TextBlock(block.kind, text, block.bbox or whole))
    return blocks


def _refilled(cell: LayoutCell, page: ParsedPage) -> LayoutCell:
    items = (item for item in page.text_items if cell.bbox and holds(cell.bbox, item))
    return replace(cell, text=" ".join(item.text for item in items))


def text_of(page: ParsedPage, blocks: list[TextBlock]) -> str:
    blocks = [block for block in blocks if block.text.strip()]
    layout = page.complexity and page.complexity.layout
    if blocks and layout and layout.column_count == 2:
        blocks = list(_column_by_column(blocks))
    runs = groupby(blocks, key=lambda block: block.kind == "list_item")
    texts = (("\n" if is_list else "\n\n").join(each.text for each in run) for is_list, run in runs)
    return markdown.tidy("\n\n".join(texts))


def _column_by_column(blocks: list[TextBlock]) -> Iterable[TextBlock]:
    """Where paragraphs happen to end level in both columns, the library reads across the page.

    Only a block that spans both, such as a title or a wide table, should end the left column early.
    """
    left, right = min(block.left for block in blocks), max(block.right for block in blocks)
    middle = (left + right) / 2
    for spans, group in groupby(blocks, key=lambda block: block.left < middle < block.right):
        run = list(group)
        wide = [block for block in run if block.right - block.left > _LEAST_COLUMN * (right - left)]
        if not spans and len({block.left >= middle for block in wide}) == 2:
            run.sort(key=lambda block: block.left >= middle)
        yield from run


def _markdown(block: LayoutBlock) -> str:
    text = block.text or ""
    match block.kind:
        case "heading":
            return f"{'#' * (block.level or 1)} {text}"
        case "list_item":
            return f"{'  ' * (block.level or 0)}{block.marker if block.ordered else '-'} {text}"
        case "table":
            rows = filter(None, [block.header, *(block.rows or [])])
            return markdown.table([cell.text for cell in row] for row in rows)
        case _ if block.lines:
            return "\n".join(["```", *block.lines, "```"])
        case _:
            return f"**{text}**" if block.bold and text else text
