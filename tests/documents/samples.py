"""Small documents, each as the bytes of its file."""

import io
from zipfile import ZIP_DEFLATED, ZipFile

import docx
import openpyxl
from PIL import Image
from reportlab.lib.utils import ImageReader
from reportlab.pdfgen.canvas import Canvas

SCAN = object()  # a page that is only a picture


def saved(save):
    save(file := io.BytesIO())
    return file.getvalue()


def pdf(*pages, **options):
    """A page is a text, SCAN, or a list of (x, y, text) with an optional font size."""
    canvas = Canvas(file := io.BytesIO(), pagesize=(612, 792), **options)
    for page in pages:
        if page is SCAN:
            canvas.drawImage(ImageReader(Image.new("L", (60, 80), 200)), 0, 0, 612, 792)
        else:
            for x, y, text, *size in [(72, 720, page)] if isinstance(page, str) else page:
                canvas.setFont("Helvetica", *size or [11])
                canvas.drawString(x, y, text)
        canvas.showPage()
    canvas.save()
    return file.getvalue()


def word(*paragraphs):
    document = docx.Document()
    for text in paragraphs:
        document.add_paragraph(text)
    return saved(document.save)


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    return book


def edited(archive, member, old, new):
    with (
        ZipFile(io.BytesIO(archive)) as source,
        ZipFile(file := io.BytesIO(), "w", ZIP_DEFLATED) as target,
    ):
        assert old in source.read(member)
        for name in source.namelist():
            content = source.read(name)
            target.writestr(name, content.replace(old, new) if name == member else content)
    return file.getvalue()
