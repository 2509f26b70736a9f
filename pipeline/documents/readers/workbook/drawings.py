"""What is drawn over a sheet's cells: check boxes, which are read, and the rest, which is not."""

from collections import defaultdict

from pipeline.documents.readers.office.drawings import CHARTS
from pipeline.documents.readers.office.package import Element, Member, parsed, tag
from pipeline.documents.readers.office.runs import check_box

MAX_COLUMNS = 2**14  # Excel's own
_USUAL_ROW = 20  # in pixels, as the offsets of an anchor are
_USUAL_COLUMN = 64
_BOX_WIDTH = 20


def has_drawn_text(sheet: Member) -> bool:
    if sheet.related("oleObject") or sheet.related("package") or sheet.related("control"):
        return True
    drawing = sheet.related("drawing")
    if drawing is None:
        return False
    root = parsed(drawing.content, recover=True)  # since no cell depends on it
    # A form control has a hidden shape here, and is drawn from the older VML.
    shown = (shape for shape in root.iter("{*}sp") if shape.find("*/*[@hidden='1']") is None)
    has_text = any(text.text for shape in shown for text in shape.iter(tag("a:t")))
    return has_text or next(root.iter(*CHARTS, tag("dgm:relIds")), None) is not None


def check_boxes(sheet: Member) -> dict[int, dict[int, str]]:
    """Gives each box and its label, by the row and the column of the cell that it lies on."""
    boxes: dict[int, dict[int, str]] = defaultdict(dict)
    drawing = sheet.related("vmlDrawing")
    if drawing is None:
        return boxes
    # Excel's VML is HTML in places, such as <br>.
    root = parsed(drawing.content.replace(b"<br>", b" "), recover=True)
    for control in root.iter("{*}ClientData"):
        shape = control.getparent()
        is_box = control.get("ObjectType") in ("Checkbox", "Radio")
        is_hidden = "visibility:hidden" in shape.get("style", "").replace(" ", "")
        is_in_a_cell = control.find("{*}FmlaLink") is not None  # as TRUE, FALSE or a number
        if is_box and not is_hidden and not is_in_a_cell and (cell := _cell_under(control)):
            row, column = cell
            mark = check_box((control.findtext("{*}Checked") or "").strip() == "1")
            label = "".join(text for box in shape.iter("{*}textbox") for text in box.itertext())
            boxes[row][column] = " ".join(f"{boxes[row].get(column, '')} {mark} {label}".split())
    return boxes


def _cell_under(control: Element) -> tuple[int, int] | None:
    """A control often overlaps its neighbours. Its box is at its left, half way down."""
    try:
        anchor = map(int, control.findtext("{*}Anchor", "").split(","))
        left, left_offset, top, top_offset, right, _, bottom, bottom_offset = anchor
    except ValueError:
        return None
    offsets = min(top_offset, _USUAL_ROW - 1) + min(bottom_offset, _USUAL_ROW - 1)
    row = ((top + bottom) * _USUAL_ROW + offsets) // (2 * _USUAL_ROW) + 1
    starts_at_an_edge = _USUAL_COLUMN - _BOX_WIDTH // 2 < left_offset <= _USUAL_COLUMN
    column = left + 1 + (starts_at_an_edge and right > left)
    return (row, column) if row > 0 and 0 < column <= MAX_COLUMNS else None
