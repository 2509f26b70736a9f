"""The inputs. Each writer puts one of a given size into a folder, and returns the job's `input`."""

import gzip
import json
import random
from collections.abc import Callable
from pathlib import Path

import datasets
import docx
import openpyxl
import PIL.Image
import pptx
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
from sklearn.datasets import load_sample_images

from benchmarks import documents
from benchmarks.similarity import WORDS

Writer = Callable[[Path, int], object]

PHOTO_SIZE = 1600, 1200


def texts(count: int, words: int = 12) -> list[str]:
    """They are all different."""
    dice = random.Random(0)
    return [" ".join([str(number), *dice.choices(WORDS, k=words)]) for number in range(count)]


def records(count: int) -> list[dict[str, object]]:
    return [{"text": text, "number": number} for number, text in enumerate(texts(count))]


def _lines(rows: list[dict[str, object]]) -> str:
    return "".join(json.dumps(row) + "\n" for row in rows)


# Tables


def jsonl(folder: Path, rows: int) -> object:
    (folder / "in.jsonl").write_text(_lines(records(rows)))
    return "in.jsonl"


def shuffled(folder: Path, rows: int) -> object:
    return {"path": jsonl(folder, rows), "shuffle": True}


def compressed(folder: Path, rows: int) -> object:
    (folder / "in.jsonl.gz").write_bytes(gzip.compress(_lines(records(rows)).encode()))
    return "in.jsonl.gz"


def json_list(folder: Path, rows: int) -> object:
    (folder / "in.json").write_text(json.dumps(records(rows), indent=1))
    return "in.json"


def csv(folder: Path, rows: int) -> object:
    pyarrow.csv.write_csv(pa.Table.from_pylist(records(rows)), folder / "in.csv")
    return "in.csv"


def parquet(folder: Path, rows: int) -> object:
    pyarrow.parquet.write_table(pa.Table.from_pylist(records(rows)), folder / "in.parquet")
    return "in.parquet"


def saved_dataset(folder: Path, rows: int) -> object:
    datasets.disable_progress_bars()
    datasets.Dataset.from_list(records(rows)).save_to_disk(folder / "in")
    return {"dataset": "in"}


def grid(folder: Path, rows: int) -> object:
    return {"grid": {"text": texts(min(rows, 100)), "number": list(range(max(rows // 100, 1)))}}


def batch_requests(folder: Path, rows: int) -> object:
    requests: list[dict[str, object]] = [
        {
            "custom_id": str(number),
            "method": "POST",
            "url": "/v1/chat/completions",
            "body": {"messages": [{"role": "user", "content": f"Say something on {text}"}]},
        }
        for number, text in enumerate(texts(rows))
    ]
    (folder / "in.jsonl").write_text(_lines(requests))
    return "in.jsonl"


def workbook(folder: Path, rows: int) -> object:
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet()
    sheet.append(["text", "number"])
    for row in records(rows):
        sheet.append(list(row.values()))
    book.save(folder / "in.xlsx")
    return "in.xlsx"


def in_fours(folder: Path, rows: int) -> object:
    """A quarter as many rows, each with a list of four texts, and with those joined."""
    made = texts(rows)
    fours = [made[start : start + 4] for start in range(0, rows, 4)]
    lines = _lines([{"parts": four, "text": "\n\n".join(four)} for four in fours])
    (folder / "in.jsonl").write_text(lines)
    return "in.jsonl"


# Documents


def text_files(folder: Path, files: int) -> object:
    (folder / "in").mkdir()
    for number, text in enumerate(texts(files)):
        (folder / f"in/{number}.txt").write_text(text)
    return "in"


def pdf(folder: Path, pages: int) -> object:
    documents.write_report(folder / "in.pdf", pages)
    return {"path": "in.pdf", "pages": True}


def scan(folder: Path, pages: int) -> object:
    documents.write_scan(folder / "in.pdf", pages)
    return {"path": "in.pdf", "pages": True, "images": True}


def _sections(pages: int) -> list[tuple[str, str]]:
    """Three to a page, each with a heading and a paragraph."""
    return [(f"Section {number}", text) for number, text in enumerate(texts(3 * pages, 150))]


def word(folder: Path, pages: int) -> object:
    document = docx.Document()
    end = document.add_paragraph()  # to add at the end takes time in proportion to the length
    for heading, text in _sections(pages):
        end.insert_paragraph_before(heading)._p.style = "Heading1"
        end.insert_paragraph_before(text)
    document.save(str(folder / "in.docx"))
    return "in.docx"


def slides(folder: Path, count: int) -> object:
    deck = pptx.Presentation()
    for number, text in enumerate(texts(count, 50)):
        slide = deck.slides.add_slide(deck.slide_layouts[1])
        slide.shapes.title.text = f"Slide {number}"
        slide.placeholders[1].text = text
    deck.save(str(folder / "in.pptx"))
    return "in.pptx"


def web_pages(folder: Path, files: int) -> object:
    (folder / "in").mkdir()
    body = "".join(f"<h2>{heading}</h2><p>{text}</p>" for heading, text in _sections(3))
    links = "".join(f'<li><a href="/{text}">{text}</a></li>' for text in texts(20, 1))
    for number in range(files):
        page = f"<title>{number}</title><nav><ul>{links}</ul></nav><main>{body}</main>"
        (folder / f"in/{number}.html").write_text(page)
    return "in"


def photos(folder: Path, count: int) -> object:
    (folder / "in").mkdir()
    photo = PIL.Image.fromarray(load_sample_images().images[0]).resize(PHOTO_SIZE)
    for number in range(count):
        photo.paste(number, (0, 0, 16, 16))
        photo.save(folder / f"in/{number}.jpg", quality=90, comment=str(number))
    return "in"
