"""Excel workbooks: one sheet's cells as text. Hidden rows and columns are data too, as in a CSV."""

from collections.abc import Iterator
from itertools import takewhile
from string import digits
from typing import NamedTuple

from openpyxl.utils import column_index_from_string

from pipeline.documents.parts import NO_TEXT, Omission, Part, Rejected, SheetRow, Task
from pipeline.documents.readers.office.package import Element, Member, is_true, opened, tag
from pipeline.documents.readers.office.runs import UNKNOWN_SYMBOL, has_unknown_symbol
from pipeline.documents.readers.workbook.cells import Cells, streamed
from pipeline.documents.readers.workbook.drawings import MAX_COLUMNS, check_boxes, has_drawn_text

_MAX_ROWS = 2**20  # Excel's own
_UNCALCULATED = (
    "a formula has no saved result; open the workbook in a spreadsheet program and save it"
)
_DRAWN = "only cells are read, so the text boxes, charts and objects on this sheet are left out"
_HIDDEN = "hidden rows and columns are read like the others; delete any that are not data"


class _Sheet(NamedTuple):
    member: Member
    is_visible: bool


def read(task: Task) -> Iterator[Part]:
    with opened(task.path, "xl/workbook.xml") as book:
        sheets = _sheets(book)
        names = list(sheets)
        if not names:
            raise Rejected(NO_TEXT)
        if task.sheet:
            name = _find(task.sheet, names)
        else:
            shown = [name for name in names if _is_shown(sheets[name])] or names[:1]
            if len(shown) > 1:
                listed = ", ".join(map(repr, shown[:10]))
                yield Omission(
                    0, f"it has {len(shown)} sheets; set `input.sheet` to one of {listed}"
                )
            name = shown[0]
        sheet = sheets[name].member
        if has_drawn_text(sheet):
            yield Omission(None, _DRAWN)
        yield from _warning_once(_rows(sheet, Cells(book)))


def _sheets(book: Member) -> dict[str, _Sheet]:
    sheets = {}
    for sheet in book.xml.iterfind("{*}sheets/{*}sheet"):
        member = book.linked(sheet.get(tag("r:id")))
        is_visible = sheet.get("state") not in ("hidden", "veryHidden")
        if member is None and is_visible:
            raise ValueError(f"its sheet {sheet.get('name')!r} is missing")
        if member and "chartsheets/" not in member.name:
            sheets[sheet.get("name", "")] = _Sheet(member, is_visible)
    return sheets


def _find(asked: str, names: list[str]) -> str:
    numbered = {str(number): name for number, name in enumerate(names, 1)}
    by_name = {name.strip().casefold(): name for name in names}
    if name := (numbered | by_name).get(asked.strip().casefold()):
        return name
    raise Rejected(f"it has no sheet {asked!r}; set `input.sheet` to one of {names}")


def _is_shown(sheet: _Sheet) -> bool:
    """Whether someone who opens the workbook sees anything on this sheet."""
    rows = streamed(sheet.member, "row")
    values = (value for row in rows for value in row.iter("{*}v", "{*}t", "{*}f"))
    return sheet.is_visible and any(value.text for value in values)


def _rows(sheet: Member, cells: Cells) -> Iterator[Part]:
    boxes = check_boxes(sheet)
    boxed_rows = sorted(boxes, reverse=True)
    hidden_columns = _hidden_columns(sheet)
    number = 0
    for row in streamed(sheet, "row"):
        number = int(float(row.get("r") or number + 1))
        if number > _MAX_ROWS:
            raise Rejected(f"the sheet has more than Excel's {_MAX_ROWS:,} rows; save it as CSV")
        while boxed_rows and boxed_rows[-1] < number:
            skipped = boxed_rows.pop()
            if skipped in boxes:  # a row with no cells is not saved
                yield SheetRow(skipped, _in_order(boxes.pop(skipped)))
        if any(_is_uncalculated(formula.getparent()) for formula in row.iter("{*}f")):
            yield Omission(number, _UNCALCULATED)
        texts = _texts(row, cells)
        for column, box in boxes.pop(number, {}).items():
            texts[column] = f"{box} {texts.get(column, '')}".strip()
        if not texts:
            continue
        if is_true(row.get("hidden")) or not hidden_columns.isdisjoint(texts):
            yield Omission(None, _HIDDEN)
        if has_unknown_symbol("".join(texts.values())):
            yield Omission(None, UNKNOWN_SYMBOL)
        if in_order := _in_order(texts):
            yield SheetRow(number, in_order)
    for number in sorted(boxes):
        yield SheetRow(number, _in_order(boxes[number]))


def _warning_once(parts: Iterator[Part]) -> Iterator[Part]:
    told = set()
    for part in parts:
        if part.number is None:
            if part in told:
                continue
            told.add(part)
        yield part


def _hidden_columns(sheet: Member) -> set[int]:
    columns: set[int] = set()
    for span in takewhile(lambda each: "min" in each.attrib, streamed(sheet, "col", "row")):
        if is_true(span.get("hidden")):
            last = min(int(span.get("max", 0)), MAX_COLUMNS)
            columns.update(range(int(span.get("min")), last + 1))
    return columns


def _texts(row: Element, cells: Cells) -> dict[int, str]:
    by_column = {}
    column = 0
    for cell in row.iterchildren("{*}c"):
        letters = cell.get("r", "").rstrip(digits)
        column = column_index_from_string(letters) if letters else column + 1
        if len(cell):
            by_column[column] = cells.text(cell)
    return by_column


def _in_order(by_column: dict[int, str]) -> list[str]:
    last = max((column for column, text in by_column.items() if text.strip()), default=0)
    return [by_column.get(column, "") for column in range(1, last + 1)]


def _is_uncalculated(cell: Element) -> bool:
    is_text = cell.get("t") in ("str", "inlineStr")  # whose result may be ""
    return not is_text and not cell.findtext("{*}v")
