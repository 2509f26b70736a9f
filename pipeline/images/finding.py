"""From whatever a row says of an image to that image, and to no file that the row may not read."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from unicodedata import normalize
from urllib.parse import unquote

from pipeline.feedback.wording import public_name
from pipeline.images.embedded import embedded_images
from pipeline.images.files import Unusable
from pipeline.images.kept import KeptImages
from pipeline.images.known import KnownImages
from pipeline.records.images import Image
from pipeline.records.values import Value, abridged

NO_NETWORK = "nothing is fetched from the network; download the image, and give its path"

_URL = re.compile(r"[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_FILE_URL = re.compile(r"file:(//(localhost)?)?(?=/(?!/))", re.IGNORECASE)
_OUTSIDE = (
    "a row may name only images under the input's folder, wherever links lead; "
    "to allow another folder, set input.image_folder"
)
_LONGEST_PATH = 4096


@dataclass(frozen=True, slots=True)
class Surroundings:
    """Where the paths of one input file's rows lead."""

    starts: tuple[Path, ...]  # the folders from which a relative path is tried, in order
    bounds: tuple[Path, ...]  # the real folders that a path may not leave
    named: Collection[str] = ()  # paths that the job's author gave, which may lead anywhere


@dataclass(frozen=True, slots=True)
class Finder:
    surroundings: Surroundings
    job_folder: Path
    known: KnownImages
    kept: KeptImages

    def find(self, value: object, named: Collection[str] = ()) -> list[Image]:
        """`named` are the paths that the job spells out for this value. Raises `Unusable`."""
        embedded = embedded_images(value, self.kept)
        if embedded:
            return embedded
        match value:
            case Image():
                return [value]
            case None:
                return []
            case list():
                return [image for each in value for image in self.find(each, named)]
            case {"url": url}:
                return self.find(url, named)
            case {"path": path}:
                return self.find(path, named)
            case str():
                return self._of_text(value, named)
        raise Unusable(f"{abridged(value, 60)} is not an image, or the path of one")

    def by_reference(self, value: Value) -> Value:
        """A copy that refers to the images in it, so that the checkpoint need not hold their bytes.

        A bare path stays text.
        """
        is_stored = isinstance(value, dict) and value.keys() == {"bytes", "path"}
        with suppress(Unusable):  # it may be any other data, and fails only a row that shows it
            pages = self.find(value) if is_stored else embedded_images(value, self.kept)
            if pages:
                return pages[0] if len(pages) == 1 else pages
        if isinstance(value, dict):
            return {key: self.by_reference(each) for key, each in value.items()}
        if isinstance(value, list):
            return list(map(self.by_reference, value))
        return value

    def _of_text(self, given: str, named: Collection[str]) -> list[Image]:
        is_named = given in named or given in self.surroundings.named
        text = given.strip()
        if not text:  # a table's empty cell
            return []
        listed = _json_list(text)
        if listed is not None:
            return self.find(listed)
        if is_remote(text):
            raise Unusable(f"{abridged(text, 80)}: {NO_NETWORK}")
        if url := _FILE_URL.match(text):
            given = text = unquote(text[url.end() :])
        if not _may_be_path(given):
            raise Unusable(f"{abridged(text, 60)!r} is not an image, or the path of one")
        flaws = {}
        for spelling in _spellings(given):
            try:
                return self._at(spelling, is_named)
            except Unusable as error:
                flaws[spelling] = error
        raise flaws[text]

    def _at(self, path: str, is_named: bool) -> list[Image]:
        starts = self.surroundings.starts
        if is_named:
            home = os.path.expanduser(path)  # noqa: PTH111
            files = [start / home for start in (*starts, self.job_folder)]
        else:
            files = [start / path for start in starts if self._is_allowed(start / path)]
        if not files:
            raise Unusable(f"{abridged(path, 200)}: {_OUTSIDE}")
        for file in files:
            if self.known.watch(file):
                return self.known.pages(file, public_name(path))
        folders = "the input's folder or the job's" if is_named else "the input's folder"
        raise Unusable(f"{abridged(path, 200)}: there is no such file in {folders}")

    def _is_allowed(self, file: Path) -> bool:
        try:
            # Unless it is strict, it takes a link that it cannot look at for a plain file.
            real = Path(os.path.realpath(file, strict=os.path.exists(file)))  # noqa: PTH110
        except OSError:
            return False
        if any(map(real.is_relative_to, self.surroundings.bounds)):
            return True
        if os.path.islink(file):  # noqa: PTH114
            self.known.watch(file)  # so that its row is tried again once a copy takes its place
        return False


def is_remote(text: str) -> bool:
    return bool(_URL.match(text)) and not _FILE_URL.match(text)


def _spellings(given: str) -> Iterable[str]:
    """The paths that may be meant, in the order in which to try them.

    A file's name may begin with a space, a table may come from Windows, and only a Mac's file
    system takes composed and decomposed accents for one name.
    """
    text = given.strip()
    slashed = text.replace("\\", "/")
    accented = (normalize(form, slashed) for form in ("NFC", "NFD"))
    return dict.fromkeys([given, slashed, text, *accented])


def _json_list(text: str) -> list[object] | None:
    """A CSV cell holds a list as JSON text."""
    with suppress(ValueError, RecursionError):
        if text.startswith("["):
            return list(json.loads(text))
    return None


def _may_be_path(text: str) -> bool:
    try:
        return len(os.fsencode(text)) <= _LONGEST_PATH and "\0" not in text
    except UnicodeError:
        return False
