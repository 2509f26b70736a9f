from datetime import date, datetime, time, timedelta

import pytest

from pipeline.feedback.errors import JobError
from tests.documents.samples import edited, saved, workbook
from tests.inputs.helpers import read, source

pytestmark = pytest.mark.usefixtures("extracted")


def opened(folder, content, **spec):
    """Each row's line and columns, and the notices."""
    (folder / "a.xlsx").write_bytes(content if isinstance(content, bytes) else saved(content.save))
    found = source(folder, path=folder / "a.xlsx", **spec)
    return [(row.line, row.error or row.columns) for row in found.rows()], " ".join(found.notices)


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
    sheet = "xl/worksheets/sheet1.xml"
    rows, _ = opened(tmp_path, edited(content, sheet, b"A2*2</f><v>", b"A2*2</f><v>4"))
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
