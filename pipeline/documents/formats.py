"""The formats that are extracted, and the libraries of the `documents` extra."""

from importlib.util import find_spec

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


def installed_libraries() -> list[str]:
    return [name for name in _LIBRARIES if find_spec(name)]
