"""The inside of an Office file: XML members of a zip archive, which refer to each other."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache, cached_property
from pathlib import Path
from typing import IO, NamedTuple
from urllib.parse import unquote
from zipfile import ZipFile

from lxml import etree
from lxml.etree import _Element as Element

from pipeline.documents.parts import ENCRYPTED, Rejected

_STANDARD = "http://schemas.openxmlformats.org/"
_MICROSOFT = "http://schemas.microsoft.com/office/"
NAMESPACES = {
    "a": _STANDARD + "drawingml/2006/main",
    "c": _STANDARD + "drawingml/2006/chart",
    "dgm": _STANDARD + "drawingml/2006/diagram",
    "m": _STANDARD + "officeDocument/2006/math",
    "mc": _STANDARD + "markup-compatibility/2006",
    "p": _STANDARD + "presentationml/2006/main",
    "r": _STANDARD + "officeDocument/2006/relationships",
    "w": _STANDARD + "wordprocessingml/2006/main",
    "a14": _MICROSOFT + "drawing/2010/main",
    "cx": _MICROSOFT + "drawing/2014/chartex",
    "w14": _MICROSOFT + "word/2010/wordml",
    "o": "urn:schemas-microsoft-com:office:office",
    "v": "urn:schemas-microsoft-com:vml",
}
# The strict form of the standard has the same elements under other namespaces.
_STRICT = re.compile(rb'="http://purl\.oclc\.org/ooxml/(\w+)/')
# These are the extensions that the readers know: equations, newer charts and text boxes.
_UNDERSTOOD = re.compile(
    rf"{_STANDARD}.*|{NAMESPACES['a14']}|.*/(chartex|wordprocessingShape|wordprocessingGroup)"
)
MAX_UNPACKED = 512 * 2**20

# Office's older container. It holds both .doc or .xls files and encrypted newer ones.
_COMPOUND_FILE = b"\xd0\xcf\x11\xe0"
_ENCRYPTED_STREAM = "EncryptedPackage".encode("utf-16-le")


@cache
def tag(name: str) -> str:
    """Spells a name such as `w:p` as lxml does."""
    prefix, local = name.split(":")
    return f"{{{NAMESPACES[prefix]}}}{local}"


def is_true(value: str | None) -> bool:
    return value in ("1", "true", "on")


def remove(elements: Iterable[Element]) -> None:
    for element in list(elements):
        parent = element.getparent()
        if parent is not None:
            element.clear()  # or else lxml takes quadratic time to move what it holds
            parent.remove(element)


def parsed(content: bytes, recover: bool = False) -> Element:
    parser = etree.XMLParser(
        recover=recover,
        resolve_entities=False,
        remove_comments=True,
        remove_pis=True,
        huge_tree=True,
        ns_clean=True,  # unwrapping an element that repeats a namespace takes quadratic time
    )
    root = etree.fromstring(content or b" ", parser)
    return etree.Element("empty") if root is None else root


class Link(NamedTuple):
    kind: str  # such as "styles" or "slideLayout"
    target: str


class Package:
    def __init__(self, archive: ZipFile, recover: bool) -> None:
        """With `recover`, XML that is not well formed is read as far as it can be."""
        self.archive = archive
        self.was_recovered = False
        self._recover = recover
        # Office ignores the case of names, and some programs write them with backslashes.
        self._names = {name.replace("\\", "/").lower(): name for name in archive.namelist()}

    def member(self, path: str) -> Member | None:
        name = self._names.get(path.lower()) or self._names.get(unquote(path).lower())
        return Member(self, name) if name else None

    def parse(self, content: bytes) -> Element:
        try:
            return parsed(content)
        except etree.XMLSyntaxError:
            if not self._recover:
                raise
        self.was_recovered = True
        return parsed(content, recover=True)


class Member:
    """One file in the archive. The standard calls it a part."""

    def __init__(self, package: Package, name: str) -> None:
        self.package = package
        self.name = name

    def open(self) -> IO[bytes]:
        return self.package.archive.open(self.name)

    @cached_property
    def content(self) -> bytes:
        return self.package.archive.read(self.name)

    @cached_property
    def xml(self) -> Element:
        content = _STRICT.sub(rb'="%s\1/2006/' % _STANDARD.encode(), self.content)
        root = self.package.parse(content)
        _choose_alternatives(root)
        return root

    def linked(self, link_id: str | None) -> Member | None:
        link = self._links.get(link_id or "")
        return self.package.member(link.target) if link else None

    def related(self, kind: str) -> Member | None:
        """Finds the member of this kind, by its link or else under its usual name."""
        usual = _resolved(self.name, f"{kind}.xml")
        targets = (link.target for link in self._links.values() if link.kind == kind)
        return self.package.member(next(targets, usual))

    @cached_property
    def _links(self) -> dict[str, Link]:
        return _links(self.package, self.name)


@contextmanager
def opened(path: Path, usual_name: str, recover: bool = False) -> Iterator[Member]:
    """Gives the file's main member, whose root is named as the usual member is: `workbook`."""
    _check_archive(path)
    with ZipFile(path) as archive:
        package = Package(archive, recover)
        links = _links(package, "").values()
        targets = (link.target for link in links if link.kind == "officeDocument")
        main = package.member(next(targets, usual_name))
        kind = Path(usual_name).stem
        if main is None or etree.QName(main.xml).localname != kind:
            raise ValueError(f"it holds no {kind}")
        yield main


def _links(package: Package, source: str) -> dict[str, Link]:
    file_name = posixpath.basename(source.replace("\\", "/"))
    listing = package.member(_resolved(source, f"_rels/{file_name}.rels"))
    if listing is None:
        return {}
    links = {}
    for link in listing.xml:
        if link.get("TargetMode") != "External":
            kind = posixpath.basename(link.get("Type", ""))
            links[link.get("Id", "")] = Link(kind, _resolved(source, link.get("Target", "")))
    return links


def _resolved(source: str, target: str) -> str:
    folder = posixpath.dirname(source.replace("\\", "/"))
    return posixpath.normpath(posixpath.join("/", folder, target.replace("\\", "/"))).lstrip("/")


def _choose_alternatives(root: Element) -> None:
    """Office saves what is new beside a stand-in for older versions. Only one of them is kept."""
    alternatives = list(root.iter(tag("mc:AlternateContent")))
    for alternative in reversed(alternatives):
        branches = [branch for branch in alternative if len(branch)]
        understood = [branch for branch in branches if _is_understood(branch)]
        chosen = (understood or branches)[:1]
        remove(branch for branch in branches if branch not in chosen)
    if alternatives:
        etree.strip_tags(root, *map(tag, ["mc:AlternateContent", "mc:Choice", "mc:Fallback"]))


def _is_understood(branch: Element) -> bool:
    prefixes = branch.get("Requires", "").split()
    return all(_UNDERSTOOD.fullmatch(branch.nsmap.get(prefix, "")) for prefix in prefixes)


def _check_archive(path: Path) -> None:
    """Refuse what no library should open."""
    with path.open("rb") as file:
        if file.read(len(_COMPOUND_FILE)) == _COMPOUND_FILE:
            if _ENCRYPTED_STREAM in file.read(MAX_UNPACKED):
                raise Rejected(ENCRYPTED)
            raise Rejected(f"damaged, or in Office's older format; save it again as {path.suffix}")
        members = ZipFile(file).infolist()
    if any(member.flag_bits & 1 for member in members):
        raise Rejected(ENCRYPTED)
    # An archive may understate these. Then it fails its checksum, or meets the worker's limits.
    if (size := sum(member.file_size for member in members)) > MAX_UNPACKED:
        raise Rejected(
            f"it unpacks to {size // 2**20:,} MiB, past the limit of {MAX_UNPACKED // 2**20} MiB"
        )
