"""Scores PDF readers against the known right readings in a folder.

    python -m benchmarks.readings FOLDER [--reader NAME ...] [--files]

Each NAME.pdf has its true text beside it, as Markdown in NAME.md. A file is right if its reading
has 95% of the true runs of three words, 90% of neighbouring paragraphs in order, and 80% of the
table rows with each cell apart. Case, punctuation and markup do not count. The other readers are
not dependencies: install those that you name.
"""

import argparse
import html
import time
import unicodedata
from collections import defaultdict
from dataclasses import dataclass
from importlib import import_module
from itertools import groupby, pairwise
from pathlib import Path
from statistics import median

import regex

# Scripts that put no space between words are compared by their letters.
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}"
WORD = regex.compile(rf"(?V1)[{UNSPACED}]|\d+|[[\p{{L}}\p{{M}}]--[{UNSPACED}]]+")
MARKUP = regex.compile(r"<!--.*?-->|</?[a-z]+ ?/?>|!\[[^]]*\]\([^)]*\)|(?<=\])\(\w+:[^)]*\)")
SHIFTED_DIGITS = regex.compile("[⁰¹²³⁴-⁹₀-₉]+")
INVISIBLE = regex.compile("[\u0640\\p{Cf}]")  # with the stroke that stretches Arabic
TABLE_RULE = regex.compile(r"[\s|:-]+")


def ours(path):
    from pipeline.documents.child import parts
    from pipeline.documents.parts import Page, Task

    return "\n\n".join(part.text for part in parts(Task(path, "pdf")) if isinstance(part, Page))


def plain_text(path):
    pages = import_module("pypdfium2").PdfDocument(path)
    return "\n\n".join(page.get_textpage().get_text_range() for page in pages)


def liteparse(path):
    parser = import_module("liteparse").LiteParse(output_format="markdown", ocr_enabled=False)
    return parser.parse(path).text


def kreuzberg(path):
    library = import_module("kreuzberg")
    config = library.ExtractionConfig(output_format="markdown", use_cache=False)
    return library.extract_file_sync(path, config=config).content


READERS = {
    "pipeline": ours,
    "pdfium": plain_text,
    "liteparse": liteparse,
    "kreuzberg": kreuzberg,
    "pdf-inspector": lambda path: import_module("pdf_inspector").process_pdf(str(path)).markdown,
    "pdf-oxide": lambda path: import_module("pdf_oxide").PdfDocument(str(path)).to_markdown_all(),
    "markitdown": lambda path: import_module("markitdown").MarkItDown().convert(path).markdown,
    "pymupdf4llm": lambda path: import_module("pymupdf4llm").to_markdown(path, use_ocr=False),
}


@dataclass
class Share:
    found: int = 0
    total: int = 0

    def __add__(self, other):
        return Share(self.found + other.found, self.total + other.total)

    def __str__(self):
        return f"{self.found:,} of {self.total:,} ({self.ratio:.0%})"

    @property
    def ratio(self):
        return self.found / self.total if self.total else 1


@dataclass
class Score:
    runs: Share
    order: Share
    rows: Share

    @property
    def is_right(self):
        return self.runs.ratio >= 0.95 and self.order.ratio >= 0.9 and self.rows.ratio >= 0.8


def share_of(checks):
    checks = list(checks)
    return Share(sum(checks), len(checks))


def words(text):
    text = SHIFTED_DIGITS.sub(r" \g<0> ", MARKUP.sub(" ", html.unescape(text)))
    return WORD.findall(INVISIBLE.sub("", unicodedata.normalize("NFKC", text)).casefold())


def runs(text):
    found = words(text)
    return list(zip(found, found[1:], found[2:], strict=False))


def is_row(line):
    return line.lstrip().startswith("|")


def paragraphs(text):
    prose = "\n".join("" if is_row(line) else line for line in text.splitlines())
    return regex.split(r"\n\s*\n|\n(?=\s*(?:[-*]|\d+\.) )", prose)


def table_rows(text):
    lines = [line for line in text.splitlines() if is_row(line) and not TABLE_RULE.fullmatch(line)]
    return [regex.split(r"(?<!\\)\|", line.strip())[1:-1] for line in lines]


def letters(cells):
    """The cells that hold any. A merged cell counts once, however many columns repeat it."""
    texts = ("".join(words(cell)) for cell in cells)
    return [text for text, _ in groupby(filter(None, texts))]


def holds(row, cells):
    remaining = iter(row)
    return all(cell in remaining for cell in cells)


def lost_rows(truth, reading):
    """Each true row of two cells or more, and whether it is lost."""
    rows = [letters(row) for row in table_rows(reading)]
    above = []
    for true in table_rows(truth):
        # A reader may give a cell that spans rows in the first of them only.
        own = [cell for at, cell in enumerate(true) if above[at : at + 1] != [cell]]
        above = true
        cells = letters(own) if len(letters(own)) > 1 else letters(true)
        if len(cells) > 1:
            yield true, not any(holds(row, cells) for row in rows)


def score(truth, reading):
    places = defaultdict(list)
    for place, run in enumerate(runs(reading)):
        places[run].append(place)
    prose = [runs(paragraph) for paragraph in paragraphs(truth)]
    cells = [runs(cell) for row in table_rows(truth) for cell in row]
    # A paragraph is where its runs are, of those that the reading has once.
    anchors = [[places[run][0] for run in each if len(places[run]) == 1] for each in prose]
    return Score(
        share_of(bool(places[run]) for each in prose + cells for run in each),
        share_of(a <= b for a, b in pairwise(median(each) for each in anchors if each)),
        share_of(not is_lost for _, is_lost in lost_rows(truth, reading)),
    )


def timed(reader, path):
    began = time.process_time()
    try:
        reading = reader(path) or ""
    except ImportError:
        raise
    except Exception:  # a file that is refused is not read right
        reading = ""
    return reading, time.process_time() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--reader", nargs="+", choices=READERS, default=["pipeline"])
    parser.add_argument("--files", action="store_true", help="list the files that are wrong")
    options = parser.parse_args()
    paths = [p for p in sorted(options.folder.rglob("*.pdf")) if p.with_suffix(".md").exists()]
    if not paths:
        parser.error(f"{options.folder} has no NAME.pdf beside a NAME.md")
    print(
        "| Reader | Files right | Runs of words | Table rows | CPU seconds |\n" + "|---" * 5 + "|"
    )
    for name in options.reader:
        timed(READERS[name], paths[0])  # so that its imports are not timed
        scores = []
        seconds = 0
        for path in paths:
            reading, spent = timed(READERS[name], path)
            seconds += spent
            each = score(path.with_suffix(".md").read_text(encoding="utf-8"), reading)
            scores.append(each)
            if options.files and not each.is_right:
                print(f"  {path.stem}: runs {each.runs}, order {each.order}, rows {each.rows}")
        right = share_of(each.is_right for each in scores)
        found = sum((each.runs for each in scores), Share())
        rows = sum((each.rows for each in scores), Share())
        print(f"| {name} | {right} | {found.ratio:.1%} | {rows} | {seconds:.1f} |", flush=True)


if __name__ == "__main__":
    main()
