"""Draws PDFs, and reads them back."""

import io
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory

from reportlab.lib.styles import ParagraphStyle
from reportlab.pdfbase.pdfdoc import PDFDictionary, PDFName, PDFStream
from reportlab.pdfgen.canvas import Canvas
from reportlab.platypus import Paragraph, SimpleDocTemplate

from pipeline.documents.parts import Page, Task
from pipeline.documents.readers import pdf

GRID = [("GRID", (0, 0), (-1, -1), 0.5, "black")]
FARES = [["Route", "Adult", "Child"], ["Holm", "12", "6"], ["Skerry", "9", "4"], ["Ness", "7", "3"]]
PROSE = (
    "The office is open from nine until five on weekdays, and until noon on Saturdays. Lost "
    "things are kept there for a month, and then given to the school fair. Boats that stay "
    "overnight pay their fee at the hut by the slipway."
)


class Drawn(Canvas):
    """A letter page, in 10-point type."""

    def __init__(self, **options):
        super().__init__(io.BytesIO(), (612, 792), initialFontSize=10, **options)

    def put(self, x, y, text, size=10, font="Helvetica", angle=0, **options):
        """Returns where the text ends, if it is level."""
        self.saveState()
        self.translate(x, y)
        self.rotate(angle)
        self.setFont(font, size)
        self.drawString(0, 0, text, **options)
        self.restoreState()
        return x + self.stringWidth(text, font, size)

    def column(self, x, y, lines, step=12, **options):
        for at, line in enumerate(lines):
            self.put(x, y - step * at, line, **options)

    def cells(self, xs, y, rows, step=16, **options):
        for at, row in enumerate(rows):
            for x, cell in zip(xs, row, strict=True):
                self.put(x, y - step * at, cell, **options)

    def add_font(self, **entries):
        """Returns its name in the page's content."""
        name = f"Own{len(self._doc.idToObject)}"
        font = {"Type": PDFName("Font"), "Subtype": PDFName("Type1"), **entries}
        fonts = self._doc.idToObject["BasicFonts"].dict
        fonts[name] = self._doc.Reference(PDFDictionary(font))
        return name

    def glyphs(self, x, y, glyphs):
        """Draws glyphs of any script from the left. Each is 5 points wide, whatever it spells."""
        codes = {glyph: 0x41 + at for at, glyph in enumerate(sorted(set(glyphs)))} | {" ": 0x20}
        pairs = [
            f"<{code:02x}> <{glyph.encode('utf-16-be').hex()}>" for glyph, code in codes.items()
        ]
        names = PDFStream(
            content="begincmap 1 begincodespacerange <00> <ff> endcodespacerange "
            f"{len(pairs)} beginbfchar {' '.join(pairs)} endbfchar endcmap"
        )
        font = self.add_font(
            BaseFont=PDFName("Helvetica"),
            FirstChar=0,
            Widths=f"[{'500 ' * 256}]",
            ToUnicode=self._doc.Reference(names),
        )
        shown = bytes(codes[glyph] for glyph in glyphs).hex()
        self.addLiteral(f"BT /{font} 10 Tf {x} {y} Td <{shown}> Tj ET")
        return x + 5 * len(glyphs)

    def read(self):
        return text_of(self.getpdfdata())


def parts_of(content):
    with TemporaryDirectory() as folder:
        path = Path(folder, "a.pdf")
        path.write_bytes(content)
        return list(pdf.read(Task(path, "pdf")))


def text_of(content):
    return "\n\n".join(part.text for part in parts_of(content) if isinstance(part, Page))


def flowed(*story):
    """The reading of paragraphs, in reportlab's markup, and of tables."""
    style = ParagraphStyle("body", spaceBefore=10, spaceAfter=10)
    story = [Paragraph(each, style) if isinstance(each, str) else each for each in story]
    SimpleDocTemplate(file := io.BytesIO()).build(story)
    return text_of(file.getvalue())


def tables_in(text):
    """The rows of each."""
    runs = groupby(text.splitlines(), lambda line: line.startswith("|"))
    return [
        [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines if "---" not in line]
        for is_table, lines in runs
        if is_table
    ]
