"""The formats that are extracted, their readers, and the libraries of the `documents` extra."""

from importlib.util import find_spec

# Raise a reader's revision when it gives other text, or reads a file that it refused. Jobs that
# have started then extract its files again.
_REVISIONS = {"pdf": 3, "word": 2, "slides": 2, "web": 2, "workbook": 2}

# Each file's suffix, and its module in `readers`.
READERS = {
    ".pdf": "pdf",
    ".docx": "word",
    ".pptx": "slides",
    ".html": "web",
    ".htm": "web",
    ".xlsx": "workbook",
    ".xlsm": "workbook",
}
_LIBRARIES = (
    *("anydoc", "openpyxl", "pypdfium2"),
    *("bs4", "cssselect2", "lxml", "markdownify", "tinycss2", "webencodings"),
)


def revision_of(reader: str) -> str:
    """Such as `pdf-2`. Whatever is stored of a reader's work is stored under this."""
    return f"{reader}-{_REVISIONS[reader]}"


def installed_libraries() -> list[str]:
    return [name for name in _LIBRARIES if find_spec(name)]
