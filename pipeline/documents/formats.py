"""The formats that are extracted, and the libraries that each needs."""

from pipeline.system import extras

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
_LIBRARIES = {
    "pdf": ["liteparse"],
    "word": ["anydoc"],
    "slides": ["pptx"],
    "web": ["bs4", "lxml", "markdownify"],
    "workbook": ["openpyxl"],
}


def is_installed(reader: str) -> bool:
    return extras.are_installed(_LIBRARIES[reader])


def require(reader: str, name: str) -> None:
    extras.require("documents", _LIBRARIES[reader], f"Reading {name}")
