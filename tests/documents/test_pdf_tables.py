import textwrap

import pytest
from reportlab.platypus import Table

from tests.documents.pdfs import FARES, GRID, PROSE, Drawn, flowed, tables_in

STYLES = {
    "grid": GRID,
    "open": [],
    "lines": [("LINEBELOW", (0, 0), (-1, -1), 0.5, "black")],
    "header rule": [("LINEBELOW", (0, 0), (-1, 0), 0.5, "black")],
    "walls": [("LINEAFTER", (0, 0), (-1, -1), 0.5, "black"), ("BOX", (0, 0), (-1, -1), 1, "black")],
    "stripes": [("ROWBACKGROUNDS", (0, 0), (-1, -1), ["lightgrey", "white"])],
    "dashes": [("GRID", (0, 0), (-1, -1), 0.5, "black", 0, (2, 2))],
}
every_style = pytest.mark.parametrize("style", STYLES.values(), ids=STYLES)


def aligned(option, value):
    return [(option, (0, 0), (-1, -1), value)]


@every_style
@pytest.mark.parametrize("side", ["LEFT", "CENTER", "RIGHT"])
@pytest.mark.parametrize("padding", [2.5, 6])
def test_a_table_between_paragraphs(style, side, padding):
    rows = [*FARES, ["Outer isle", "-15", "7.50"], ["Sound", "", "2"], ["Voe", "1 200", ""]]
    spacing = aligned("LEFTPADDING", padding) + aligned("RIGHTPADDING", padding)
    text = flowed(PROSE, Table(rows, style=style + spacing + aligned("ALIGN", side)), PROSE)
    assert tables_in(text) == [rows]
    assert text.startswith(PROSE + "\n\n|") and text.endswith("|\n\n" + PROSE)


def test_cells_that_only_a_rule_parts_stay_apart():
    rows = [["Route", "Adult", "Child"], ["Holm", "12", "6"], ["Outer isle", "1500", "750"]]
    spacing = aligned("LEFTPADDING", 0.6) + aligned("RIGHTPADDING", 0.6)
    assert tables_in(flowed(Table(rows, style=GRID + spacing))) == [rows]


@every_style
@pytest.mark.parametrize("level", ["TOP", "MIDDLE", "BOTTOM"])
@pytest.mark.parametrize("tall", [0, 1, 2, 3])
def test_a_cell_of_two_lines_stays_in_its_row(style, level, tall):
    rows = [
        ["Port", "Note", "Fee"],
        ["Holm", "calm", "7"],
        ["Ness", "deep", "9"],
        ["Voe", "dry", "4"],
    ]
    rows[tall][1] = "Rough water in\nthe winter"
    text = flowed(PROSE, Table(rows, style=style + aligned("VALIGN", level)), PROSE)
    assert tables_in(text) == [[[cell.replace("\n", " ") for cell in row] for row in rows]]


@pytest.mark.parametrize("level", ["TOP", "MIDDLE", "BOTTOM"])
def test_a_tall_cell_is_in_each_of_its_rows_and_a_wide_one_in_its_first_column(level):
    rows = [
        ["Boat", "2023", "", "2024", ""],
        ["", "Trips", "Late", "Trips", "Late"],
        ["Tern", "410", "12", "5", "6"],
        ["Auk", "388", "", "none", ""],
        ["Total", "", "", "9", "8"],
    ]
    merged = [(0, 0, 0, 1), (1, 0, 2, 0), (3, 0, 4, 0), (2, 2, 2, 3), (3, 3, 4, 3), (0, 4, 2, 4)]
    style = [("SPAN", corners[:2], corners[2:]) for corners in merged]
    style += GRID + aligned("VALIGN", level) + aligned("ALIGN", "CENTER")
    text = flowed(Table([row[:] for row in rows], style=style))
    rows[1][0] = "Boat"
    rows[3][2] = "12"
    assert tables_in(text) == [rows]


@pytest.mark.parametrize("is_ruled", [True, False])
@pytest.mark.parametrize("is_table_first", [True, False])
@pytest.mark.parametrize(("table_x", "prose_x"), [(60, 300), (330, 60)])
@pytest.mark.parametrize("step", [12, 16])
def test_prose_beside_a_table(is_ruled, is_table_first, table_x, prose_x, step):
    page = Drawn()
    draws = [
        lambda: page.cells([table_x + 4 + 70 * at for at in range(3)], 700, FARES, step),
        lambda: page.column(prose_x, 700, textwrap.wrap(PROSE, 48)),
    ]
    for draw in draws if is_table_first else draws[::-1]:
        draw()
    if is_ruled:
        page.grid([table_x + 70 * at for at in range(4)], [709 - step * at for at in range(5)])
    text = page.read()
    assert tables_in(text) == [FARES] and PROSE in text


@pytest.mark.parametrize("style", [GRID, []])
@pytest.mark.parametrize("repeats", [0, 1])
def test_each_page_of_a_long_table_has_its_header_once(style, repeats):
    rows = [[f"Isle {n}", str(n + 10), str(7 * n)] for n in range(100)]
    tables = tables_in(flowed(Table([FARES[0], *rows], 90, style=style, repeatRows=repeats)))
    assert [table[0] for table in tables] == [FARES[0]] * 3
    assert [row for table in tables for row in table[1:]] == rows


@pytest.mark.parametrize("style", [GRID, []])
def test_a_last_row_that_is_alone_on_its_page(style):
    rows = [[f"Isle {n}", str(n + 10), str(7 * n)] for n in range(38)]
    first, second = tables_in(flowed(Table([FARES[0], *rows], 90, style=style)))
    assert first == [FARES[0], *rows[:-1]] and second == [FARES[0], rows[-1]]


@pytest.mark.parametrize(
    ("angle", "is_ruled"), [(90, True), (90, False), (270, True), (270, False), (45, False)]
)
def test_turned_headings_stand_over_their_columns(angle, is_ruled):
    page = Drawn()
    page.put(72, 720 if is_ruled else 700, "Route")
    for x, heading in (150, "Adult fare"), (200, "Child"):
        y = 700 + page.stringWidth(heading) if angle == 270 else 700
        page.put(x if angle == 270 else x + 7, y, heading, angle=angle)
    page.cells([72, 150, 200], 684, FARES[1:])
    if is_ruled:
        page.grid([68, 140, 190, 240], [750, 696, 680, 664, 648])
    assert tables_in(page.read()) == [[["Route", "Adult fare", "Child"], *FARES[1:]]]


def test_a_narrow_table_stays_between_the_short_lines_to_its_left():
    text = flowed("Pay here.", Table(FARES, style=GRID), "Dogs go free.")
    assert text.startswith("Pay here.\n\n|") and text.endswith("|\n\nDogs go free.")


def test_typed_figures_that_one_space_parts():
    rows = [*FARES, ["All", "1000000", "2000000"]]
    page = Drawn()
    page.column(72, 700, [f"{a:8}{b:>8}{c:>8}" for a, b, c in rows], font="Courier")
    assert tables_in(page.read()) == [rows]


def test_a_header_of_two_lines_under_a_ruled_heading():
    page = Drawn()
    page.cells([160, 240], 732, [["Summer", "Winter"]])
    page.line(160, 726, 280, 726)
    page.cells([72, 160, 240], 714, [["", "Adult", "Child"], ["Route", "Fare", "Fare"]], 12)
    page.line(72, 696, 280, 696)
    page.cells([72, 160, 240], 684, FARES[1:] * 2)
    assert ["Route", "Adult Fare", "Child Fare"] in tables_in(page.read())[0]


def test_a_justified_cell_stays_in_its_row():
    page = Drawn()
    page.put(72, 724, "Route")
    for x, kind in (160, "adult"), (240, "child"):
        page.put(x, 724, "Lowest fare")
        page.put(x, 712, "for one", wordSpace=25)
        page.put(x, 700, kind)
    page.cells([72, 160, 240], 684, FARES[1:])
    page.grid([68, 156, 236, 316], [736, 696, 680, 664, 648])
    header = ["Route", "Lowest fare for one adult", "Lowest fare for one child"]
    assert tables_in(page.read()) == [[header, *FARES[1:]]]


@pytest.mark.parametrize(
    ("cells", "wanted"),
    [
        (["Holm\nNess", "12\n7", "6\n3"], [["Holm", "12", "6"], ["Ness", "7", "3"]]),
        (["Mean\nFare", "12\n(1)", "6\n(2)"], [["Mean Fare", "12 (1)", "6 (2)"]]),
    ],
)
def test_cells_that_each_hold_two_figures(cells, wanted):
    text = flowed(Table([FARES[0], cells, FARES[2]], style=GRID))
    assert tables_in(text) == [[FARES[0], *wanted, FARES[2]]]


def test_a_table_that_is_drawn_column_by_column():
    page = Drawn()
    for x, cells in zip((72, 160, 240), zip(*FARES, strict=True), strict=True):
        page.column(x, 700, cells, 14)
    assert tables_in(page.read()) == [FARES]


def test_labels_outside_the_grid_begin_their_rows():
    page = Drawn()
    page.cells([72, 160, 240], 700, FARES)
    page.grid([150, 230, 310], [712 - 16 * at for at in range(5)])
    assert tables_in(page.read()) == [FARES]


def test_a_heading_over_some_columns_is_in_the_table():
    page = Drawn()
    page.put(200, 714, "Fare in pounds")
    page.cells([72, 200, 250], 700, FARES)
    assert tables_in(page.read()) == [[["", "Fare in pounds", ""], *FARES]]


def test_a_currency_sign_stays_with_its_amount_and_leaders_go():
    page = Drawn()
    rows = [["Fares" + " ." * 12, "$", "1,200"], ["Fees" + "." * 25, "$", "(35)"]]
    page.cells([72, 200, 240], 700, [*rows, ["Net", "$", "1,165"]])
    assert tables_in(page.read()) == [
        [["Fares", "$ 1,200"], ["Fees", "$ (35)"], ["Net", "$ 1,165"]]
    ]


def test_a_frame_around_columns_is_no_table():
    page = Drawn()
    page.put(72, 720, "Notices")
    for x in 72, 320:
        page.column(x, 690, textwrap.wrap(" ".join([PROSE] * 3), 46))
    page.grid([60, 310, 560], [740, 710, 400])
    assert page.read().split() == ["Notices", *PROSE.split() * 6]
