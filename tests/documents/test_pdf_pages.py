"""What a page shows is read, and what it hides is not."""

import re
import textwrap

import pytest
from PIL import Image
from pypdfium2 import PdfDocument
from reportlab import rl_config
from reportlab.lib.utils import ImageReader
from reportlab.pdfbase.pdfdoc import PDFDictionary, PDFName

from pipeline.documents.parts import Omission, Page, Rejected
from tests.documents.pdfs import FARES, PROSE, Drawn, parts_of, tables_in, text_of


def picture(page, x=0, y=0, width=612, height=792):
    page.drawImage(ImageReader(Image.new("L", (8, 8), 200)), x, y, width, height)


@pytest.mark.parametrize("viewed", [0, 90, 180, 270])
@pytest.mark.parametrize("drawn", [0, 90, 180, 270, 2, 30])
def test_a_turned_page(viewed, drawn):
    page = Drawn()
    page.setPageRotation(viewed)
    page.translate(300, 300)
    page.rotate(drawn)
    page.column(-150, 100, textwrap.wrap(PROSE, 60))
    page.cells([-150, -50, 50], 0, FARES)
    text = page.read()
    assert text.startswith(PROSE + "\n\n|") and tables_in(text) == [FARES]


@pytest.mark.parametrize("angle", [45, 90, 180, 270])
def test_a_turned_note_follows_the_page_s_text(angle):
    page = Drawn()
    page.put(300, 300, "Draft of 3 May.", angle=angle)
    page.column(72, 700, textwrap.wrap(PROSE, 60))
    assert page.read() == f"{PROSE}\n\nDraft of 3 May."


def white(page):
    page.setFillGray(1)
    page.put(72, 600, "Secret")


def on_its_own_colour(page):
    page.rect(60, 590, 100, 30, stroke=0, fill=1)
    page.put(72, 600, "Secret")


def under_a_shape(page):
    page.put(72, 600, "Secret")
    page.rect(70, 597, 40, 12, stroke=0, fill=1)


def under_a_picture(page):
    page.put(72, 600, "Secret")
    picture(page, 60, 590, 100, 30)


def transparent(page):
    page.setFillAlpha(0)
    page.put(72, 600, "Secret")


def in_a_transparent_group(page):
    page.beginForm("group")
    page.put(72, 600, "Secret")
    page.endForm()
    page._doc.idToObject["FormXob.group"].compression = 0
    page.setFillAlpha(0)
    page.doForm("group")


def clipped(page):
    path = page.beginPath()
    path.rect(0, 0, 50, 50)
    page.clipPath(path, stroke=0)
    page.put(72, 600, "Secret")


def cropped(page):
    page.setCropBox((0, 650, 612, 792))
    page.put(72, 600, "Secret")


@pytest.mark.parametrize(
    "hide",
    [
        white,
        on_its_own_colour,
        under_a_shape,
        under_a_picture,
        transparent,
        in_a_transparent_group,
        clipped,
        cropped,
        lambda page: page.put(72, 600, "Secret", mode=3),
        lambda page: page.put(72, 600, "Secret", mode=7),
        lambda page: page.put(72, 600, "Secret", size=0.4),
        lambda page: page.put(700, 600, "Secret"),
    ],
)
def test_hidden_text_is_left_out(hide):
    page = Drawn()
    page.put(72, 700, "Seen.")
    hide(page)
    assert page.read() == "Seen."


@pytest.mark.parametrize(("state", "wanted"), [("OFF", "Seen."), ("ON", "Seen.\n\nLayered.")])
def test_a_layer_is_read_if_it_is_on(state, wanted):
    page = Drawn()
    page.put(72, 700, "Seen.")
    layer = page._doc.Reference(PDFDictionary({"Type": PDFName("OCG"), "Name": "(Answers)"}))
    reference = layer.format(page._doc).decode()
    page._doc.Catalog.__NoDefault__ = [*page._doc.Catalog.__NoDefault__, "OCProperties"]
    page._doc.Catalog.OCProperties = f"<</OCGs [{reference}] /D <</{state} [{reference}]>>>>"
    page.addLiteral("/OC /Answers BDC")
    page.put(72, 600, "Layered.")
    page.addLiteral("EMC")
    page.showPage()
    fonts = page._doc.Reference(page._doc.idToObject["BasicFonts"])
    resources = {"Font": fonts, "Properties": PDFDictionary({"Answers": layer})}
    page._doc.Pages[0].Resources = PDFDictionary(resources)
    assert page.read() == wanted


def test_a_blacked_out_word_leaves_the_rest_of_its_line():
    page = Drawn()
    page.put(72, 700, "Paid to Smith on Monday.")
    page.rect(71 + page.stringWidth("Paid to "), 697, 28, 12, stroke=0, fill=1)
    assert page.read().split() == ["Paid", "to", "on", "Monday."]


def test_text_under_a_patch_gives_way_to_the_text_on_it():
    page = Drawn()
    page.put(72, 700, "The fee is 40 pounds.")
    page.setFillGray(1)
    page.rect(60, 690, 200, 30, stroke=0, fill=1)
    page.setFillGray(0)
    page.put(72, 700, "The fee is 55 pounds.")
    assert page.read() == "The fee is 55 pounds."


def test_a_word_that_is_written_again_on_a_patch_is_read():
    page = Drawn()
    x = page.put(72, 700, "4")
    page.setFillGray(1)
    page.rect(60, 690, 200, 30, stroke=0, fill=1)
    page.setFillGray(0)
    page.put(72, 700, "4")
    page.put(x - 1, 700, "0 pounds")
    assert page.read() == "40 pounds"


def white_on_black(page):
    page.rect(60, 590, 100, 30, stroke=0, fill=1)
    page.setFillGray(1)
    page.put(72, 600, "Shown.")


def highlighted(page):
    page.put(72, 600, "Shown.")
    page.setFillColor("yellow", alpha=0.4)
    page.rect(60, 590, 100, 30, stroke=0, fill=1)


def outlined(page):
    page.setFillAlpha(0)
    page.put(72, 600, "Shown.", mode=1)


def painted_through(page):
    page.addLiteral("BT 7 Tr 72 600 Td (Shown.) Tj ET")
    page.rect(60, 590, 100, 30, stroke=0, fill=1)


def in_a_moved_form(page):
    page.beginForm("form")
    page.put(10, 10, "Shown.")
    page.endForm()
    page.translate(62, 590)
    page.doForm("form")


@pytest.mark.parametrize(
    "show", [white_on_black, highlighted, outlined, painted_through, in_a_moved_form]
)
def test_text_that_only_seems_hidden_is_read(show):
    page = Drawn()
    page.put(72, 700, "Seen.")
    show(page)
    assert page.read() == "Seen.\n\nShown."


@pytest.mark.parametrize("layer", ["inkless", "under the picture", "transparent"])
@pytest.mark.parametrize("skew", [0, 1.5])
def test_a_scan_is_read_by_its_ocr_layer(layer, skew):
    def write(page, **options):
        page.saveState()
        page.rotate(skew)
        for at, line in enumerate(textwrap.wrap(PROSE, 70)):
            x = 72
            for word in line.split():
                x = page.put(x, 700 - 13 * at, word, **options) + 3
        page.restoreState()

    write(paper := Drawn())
    scan = ImageReader(PdfDocument(paper.getpdfdata())[0].render(grayscale=True).to_pil())
    page = Drawn()
    if layer == "under the picture":
        write(page)
    page.drawImage(scan, 0, 0, 612, 792)
    if layer == "inkless":
        write(page, mode=3)
    if layer == "transparent":
        page.setFillAlpha(0)
        write(page)
    assert page.read() == PROSE


def test_a_scan_with_only_a_stamp_is_refused():
    page = Drawn()
    picture(page)
    page.put(72, 20, "Scanned on 3 May")
    with pytest.raises(Rejected, match="OCR"):
        page.read()


def three_pages(**options):
    document = Drawn(**options)
    for text in "First.", "Second.", "Third.":
        document.put(72, 400, text)
        document.showPage()
    return document.getpdfdata()


def test_a_missing_page_fails_alone():
    content = three_pages().replace(b"/Kids [ 3 0 R 4 0 R", b"/Kids [ 3 0 R 0 0 R")
    first, second, third = parts_of(content)
    assert (first, third) == (Page(1, "First."), Page(3, "Third."))
    assert isinstance(second, Omission) and second.number == 2 and "damaged" in second.text


@pytest.mark.parametrize(("place", "is_lost"), [(2, True), (-2, False)])
def test_damage_to_what_a_page_draws_is_told(place, is_lost, monkeypatch):
    monkeypatch.setattr(rl_config, "useA85", False)
    content = three_pages(pageCompression=1)
    assert len(parts_of(content)) == 3
    stream = re.findall(rb"(?s)>>\s*stream\r?\n(.*?)endstream", content)[1]
    damaged = bytearray(stream)
    damaged[place] ^= 0xFF
    first, second, third, warning = parts_of(content.replace(stream, damaged))
    assert (first, third) == (Page(1, "First."), Page(3, "Third."))
    assert isinstance(second, Omission) == is_lost
    assert warning.number is None and "damaged" in warning.text


def test_text_fields_stand_beside_their_labels():
    page = Drawn()
    form = page.acroForm
    fields = [
        ("Name:", {"value": "Ann Holm"}),
        ("Notes:", {"value": "Two dogs\nand a cat", "fieldFlags": "multiline"}),
        ("Code:", {"value": "0417", "fieldFlags": "comb", "maxlen": 4}),
        ("Password:", {"value": "swordfish", "fieldFlags": "password"}),
        ("Office:", {"value": "unseen", "annotationFlags": "hidden"}),
        ("Blank:", {}),
    ]
    for at, (label, options) in enumerate(fields):
        x = page.put(72, 700 - 60 * at, label)
        form.textfield(name=label, x=x + 4, y=695 - 60 * at, height=16, **options)
    wanted = "Name: Ann Holm|Notes: Two dogs and a cat|Code: 0417|Password:|Office:|Blank:"
    assert page.read().split("\n\n") == wanted.split("|")


def test_boxes_and_buttons_show_their_state():
    page = Drawn()
    for at, label in enumerate(["Car", "Dog"]):
        page.acroForm.checkbox(name=label, checked=not at, x=72, y=698 - 20 * at, size=10)
        page.put(88, 700 - 20 * at, label)
    for at, label in enumerate(["Single", "Return"]):
        page.acroForm.radio(name="trip", value=label, selected=at, x=72, y=658 - 20 * at, size=10)
        page.put(88, 660 - 20 * at, label)
    assert page.read().split("\n\n") == ["☒ Car", "☐ Dog", "☐ Single", "☒ Return"]


@pytest.mark.parametrize("kind", ["choice", "listbox"])
def test_a_list_gives_the_label_of_what_is_chosen(kind):
    page = Drawn()
    x = page.put(72, 700, "Port:")
    options = [("Holm", "h"), ("Skerry", "s")]
    getattr(page.acroForm, kind)(name="port", value="s", options=options, x=x + 4, y=680, height=30)
    assert page.read() == "Port: Skerry"


def test_a_form_without_its_list_of_fields():
    page = Drawn()
    x = page.put(72, 700, "Name:")
    page.acroForm.textfield(name="name", value="Ann", x=x + 4, y=695, height=16)
    assert text_of(page.getpdfdata().replace(b"/AcroForm", b"/Unlisted")) == "Name: Ann"


def test_text_typed_onto_a_page_is_read_and_a_comment_is_not():
    page = Drawn()
    page.put(72, 700, "Signed:")
    page.freeTextAnnotation("Ann Holm", "/Helv 10 Tf", Rect=(110, 695, 200, 711))
    page.textAnnotation("Check this", (300, 695, 320, 711))
    assert page.read() == "Signed: Ann Holm"
