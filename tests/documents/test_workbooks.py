from datetime import date, datetime, time, timedelta

import pytest
from openpyxl.cell.rich_text import CellRichText, TextBlock
from openpyxl.cell.text import InlineFont
from openpyxl.styles import Font

from pipeline.feedback.errors import JobError
from tests.documents import office
from tests.documents.samples import edited, saved, workbook
from tests.inputs.helpers import read, source

pytestmark = pytest.mark.usefixtures("extracted")

SHEET = "xl/worksheets/sheet1.xml"


def opened(folder, content, **spec):
    """Each row's line and columns, and the notices."""
    content = content if isinstance(content, bytes) else saved(content.save)
    rows, notices = office.opened(folder, "a.xlsx", content, **spec)
    return [(row.line, row.error or row.columns) for row in rows], notices


def test_every_cell_is_text(tmp_path):
    cells = {
        "007": "007",
        "3": 3.0,
        "0.3": 0.1 + 0.2,
        "TRUE": True,
        "2024-02-01": date(2024, 2, 1),
        "2024-02-01 09:30:00": datetime(2024, 2, 1, 9, 30),
        "09:30:00": time(9, 30),
        "26:05:00": timedelta(hours=26, minutes=5),
        "two\nlines": "two\nlines",
        "": None,
        "00501": 501,
    }
    book = workbook(Data=[["n", "value"], *enumerate(cells.values())])
    book["Data"].cell(len(cells) + 1, 2).number_format = "00000"
    assert [row["value"] for row in read(tmp_path, "a.xlsx", saved(book.save))] == list(cells)


def test_a_formula_gives_its_result_and_one_without_fails_its_row(tmp_path):
    cells = [["n", "twice"], [2, "=A2*2"], [3], [4, "=A4*2"], [None, "=SUM(B2:B4)"]]
    content = saved(workbook(Data=cells).save)
    rows, _ = opened(tmp_path, edited(content, SHEET, b"A2*2</f><v>", b"A2*2</f><v>4"))
    assert [columns["twice"] for _, columns in rows[:2]] == ["4", ""]
    assert [line for line, cause in rows[2:] if "no saved result" in cause] == [4, 5]


def test_a_merged_title_is_skipped_wherever_the_table_starts(tmp_path):
    rows = [
        [],
        [None, "Harbour fees"],
        [None, "port", "fee"],
        [None, "Aster", 4],
        [],
        [None, "Brine", 5, "x"],
    ]
    book = workbook(Data=rows)
    book["Data"].merge_cells("B2:C2")
    rows, notices = opened(tmp_path, book)
    assert rows == [
        (4, {"port": "Aster", "fee": "4"}),
        (6, {"port": "Brine", "fee": "5", "column_4": "x"}),
    ]
    assert notices.startswith("a.xlsx:3: taken as the header, under a title of 1 line")


def test_the_header_can_be_given(tmp_path):
    book = workbook(Data=[["a", "b"], [], ["c", "d"], [1, 2]])
    assert opened(tmp_path, book, header=3) == ([(4, {"c": "1", "d": "2"})], "")
    assert opened(tmp_path, book, header=False)[0][0] == (1, {"column_1": "a", "column_2": "b"})
    with pytest.raises(JobError, match=r"a\.xlsx:2: this line has no names"):
        opened(tmp_path, book, header=2)


def test_one_of_several_sheets_must_be_picked_by_name_or_number(tmp_path):
    book = workbook(Hidden=[["n"], [1]], Blank=[], Fees=[["n"], [3]], **{"2024": [["n"], [4]]})
    book["Hidden"].sheet_state = "hidden"
    with pytest.raises(JobError, match=r"a\.xlsx: it has 2 sheets; set `input.sheet` .*'2024'"):
        opened(tmp_path, book)
    (tmp_path / "b.csv").write_text("n\n5")
    with pytest.raises(JobError, match="2 sheets"):
        list(source(tmp_path, path=tmp_path).rows())
    for sheet, n in ("fees", "3"), (2024, "4"), (1, "1"):
        assert opened(tmp_path, book, sheet=sheet) == ([(2, {"n": n})], "")
    with pytest.raises(JobError, match=r"no sheet 'Costs'.*'Fees'"):
        opened(tmp_path, book, sheet="Costs")
    del book["2024"]
    assert opened(tmp_path, book) == ([(2, {"n": "3"})], "")


def rich(*runs):
    """A run is a text, or a text and its font's settings."""
    return CellRichText(
        [run if isinstance(run, str) else TextBlock(InlineFont(**run[1]), run[0]) for run in runs]
    )


@pytest.mark.parametrize(
    ("value", "look", "text"),
    [
        (rich("10", ("6", {"vertAlign": "superscript"})), {}, "10⁶"),
        (rich("CO", ("2", {"vertAlign": "subscript"})), {}, "CO₂"),
        (rich("Sales ", ("(a)", {"vertAlign": "superscript"})), {}, "Sales (a)"),
        (rich("5 ", ("m", {"rFont": "Symbol"}), "g"), {}, "5 μg"),
        (rich("14", ("C", {"b": True})), {"font": Font(vertAlign="superscript")}, "¹⁴C"),
        (rich(("40", {"strike": True}), "35"), {}, "~~40~~35"),
        ("Done", {"font": Font(strike=True)}, "Done"),
        ("ü", {"font": Font(name="Wingdings")}, "✓"),
        ("2\xad6 har\xadbours", {}, "2-6 harbours"),
        ("_xD83D__xDEA4_ _x005F_x0041_", {}, "🚤 _x0041_"),
        (1000001, {"number_format": "000\\-0000"}, "100-0001"),
        (0.5, {"number_format": "[s].00"}, "12:00:00"),
        (5, {"number_format": "0.0 m"}, "5"),
        (0.25, {"number_format": "[Blue]hh:mm:ss.00"}, "06:00:00"),
        (45323, {"number_format": '[$-en-GB]"on "d\\n mmm'}, "2024-02-01"),
        (10**9, {"number_format": "yyyy-mm-dd"}, "1000000000"),
    ],
)
def test_a_cell_keeps_the_meaning_that_it_shows(tmp_path, value, look, text):
    book = workbook(Data=[["n", "value"], [1, value]])
    for name, setting in look.items():
        setattr(book["Data"]["B2"], name, setting)
    assert opened(tmp_path, book) == ([(2, {"n": "1", "value": text})], "")


@pytest.mark.parametrize(
    ("member", "old", "new"),
    [
        ("xl/styles.xml", "<fill><patternFill/></fill>", "<fill/>"),
        ("xl/styles.xml", '<family val="2"/>', '<family val="34"/>'),
        ("xl/styles.xml", '<color theme="1"/>', '<color rgb="red"/>'),
        ("xl/styles.xml", "<cellStyle ", '<cellStyle xxid="1" '),
        ("xl/workbook.xml", "<workbookView ", '<workbookView WindowWidth="9" '),
        ("xl/workbook.xml", "</sheets>", '<sheet name="Old" state="veryHidden"/></sheets>'),
        ("docProps/core.xml", "</dcterms:created>", "</dcterms:created><company/>"),
        (SHEET, "<sheetView ", '<sheetView view="wide" '),
        (SHEET, '<c r="B2"', '<c s="99" r="B2"'),
        (SHEET, ' r="B2"', ""),
        (SHEET, 'ref="A1:B2"', 'ref="A1:"'),
    ],
)
def test_a_flaw_that_bears_on_no_cell_costs_nothing(tmp_path, member, old, new):
    content = saved(workbook(Data=[["port", "fee"], ["Holm", 4]]).save)
    content = edited(content, member, old.encode(), new.encode())
    assert opened(tmp_path, content) == ([(2, {"port": "Holm", "fee": "4"})], "")


def test_a_check_box_is_read_in_the_cell_that_it_lies_on(tmp_path):
    boxes = "".join(
        f'<v:shape><v:textbox>Paid</v:textbox><x:ClientData ObjectType="Checkbox"><x:Anchor>'
        f"1, 2, {top}, 0, 2, 0, {top + 1}, 0</x:Anchor>{state}</x:ClientData></v:shape>"
        for top, state in ((1, "<x:Checked>1</x:Checked>"), (2, ""))
    )
    content = saved(workbook(Data=[["port", "fee"], ["Holm"], ["Skerry"]]).save)
    content = office.linking(content, SHEET, vmlDrawing=f"<xml {office.XMLNS}>{boxes}</xml>")
    rows, _ = opened(tmp_path, content)
    assert [columns["fee"] for _, columns in rows] == ["☒ Paid", "☐ Paid"]


def test_a_text_box_over_the_cells_is_told_of(tmp_path):
    drawing = f"<wsDr {office.XMLNS}><sp><a:t>In thousands</a:t></sp></wsDr>"
    content = office.linking(saved(workbook(Data=[["n"], [1]]).save), SHEET, drawing=drawing)
    rows, notices = opened(tmp_path, content)
    assert rows == [(2, {"n": "1"})] and "text boxes" in notices


@pytest.mark.parametrize(("kind", "which"), [("row", 2), ("column", "B")])
def test_hidden_rows_and_columns_are_read_with_a_warning(tmp_path, kind, which):
    book = workbook(Data=[["port", "fee"], ["Holm", 4]])
    getattr(book["Data"], f"{kind}_dimensions")[which].hidden = True
    rows, notices = opened(tmp_path, book)
    assert rows == [(2, {"port": "Holm", "fee": "4"})] and "hidden" in notices
