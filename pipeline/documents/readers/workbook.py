"""Excel workbooks, by openpyxl: one sheet's cells as text."""

from collections.abc import Iterator
from datetime import datetime, time, timedelta

from openpyxl import Workbook, load_workbook
from openpyxl.cell.read_only import ReadOnlyCell
from openpyxl.utils.escape import unescape

from pipeline.documents import archives
from pipeline.documents.parts import Omission, Part, Rejected, SheetRow, Task

_MAX_ROWS = 2**20  # Excel's own
_UNCALCULATED = (
    "a formula has no saved result; open the workbook in a spreadsheet program and save it"
)

_Rows = Iterator[tuple[int, tuple[ReadOnlyCell, ...]]]


def read(task: Task) -> Iterator[Part]:
    archives.check(task.path)
    # The library gives either formulas or their results, and only both show that one is missing.
    with task.path.open("rb") as first, task.path.open("rb") as second:
        book = load_workbook(first, read_only=True, keep_links=False)
        names = [sheet.title for sheet in book.worksheets]
        if task.sheet:
            name = _find(task.sheet, names)
        else:
            shown = [name for name in names if _is_shown(book, name)] or names[:1]
            if len(shown) > 1:
                listed = ", ".join(map(repr, shown[:10]))
                yield Omission(
                    0, f"it has {len(shown)} sheets; set `input.sheet` to one of {listed}"
                )
            name = shown[0]
        results = None
        for number, cells in _rows(book, name):
            if formulas := [at for at, cell in enumerate(cells) if cell.data_type == "f"]:
                results = results or _rows(load_workbook(second, True, data_only=True), name)
                cells = next(row for at, row in results if at == number)
                if any(_is_uncalculated(cells[at]) for at in formulas):
                    yield Omission(number, _UNCALCULATED)
            texts = [_text(cell) for cell in cells]
            while texts and not texts[-1].strip():
                texts.pop()
            if texts:
                yield SheetRow(number, texts)


def _find(asked: str, names: list[str]) -> str:
    numbered = {str(number): name for number, name in enumerate(names, 1)}
    by_name = {name.strip().casefold(): name for name in names}
    if name := (numbered | by_name).get(asked.strip().casefold()):
        return name
    raise Rejected(f"it has no sheet {asked!r}; set `input.sheet` to one of {names}")


def _is_shown(book: Workbook, name: str) -> bool:
    """Whether someone who opens the workbook sees anything on this sheet."""
    cells = (cell for _, row in _rows(book, name) for cell in row)
    return book[name].sheet_state == "visible" and any(cell.value is not None for cell in cells)


def _rows(book: Workbook, name: str) -> _Rows:
    book[name].reset_dimensions()  # some programs declare one cell, and others a million rows
    for number, cells in enumerate(book[name].iter_rows(), 1):
        if number > _MAX_ROWS:
            raise Rejected(f"the sheet has more than Excel's {_MAX_ROWS:,} rows; save it as CSV")
        yield number, cells


def _is_uncalculated(result: ReadOnlyCell) -> bool:
    return result.value is None and result.data_type != "str"  # which is a result of ""


def _text(cell: ReadOnlyCell) -> str:
    """The value, whatever the locale and the format in which it is shown."""
    match value := cell.value:
        case None:
            return ""
        case bool():
            return str(value).upper()
        case int() | float() if set(cell.number_format) == {"0"} and value % 1 == 0:
            return f"{int(value):0{len(cell.number_format)}d}"  # a postcode keeps its zeros
        case float():
            return f"{value:.15g}"  # Excel's precision, so that 0.1 + 0.2 is 0.3
        case datetime() if value.time() == time() and "h" not in cell.number_format.lower():
            return value.date().isoformat()
        case timedelta():
            minutes, seconds = divmod(abs(round(value.total_seconds())), 60)
            return f"{'-' * (value.days < 0)}{minutes // 60}:{minutes % 60:02}:{seconds:02}"
        case _:
            return unescape(str(value)).replace("\r\n", "\n").replace("\r", "\n")
