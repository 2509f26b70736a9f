"""A job as its dataset's card shows it. A card gets published, so it tells of no private place."""

from __future__ import annotations

import os
import re
from pathlib import Path

from pipeline.feedback.wording import public_name
from pipeline.job import Job

_ADDRESS = "http://HOST/v1"
_FOLDER = "FOLDER"
_NAME_KEYS = ("name", "adapter_path", "dataset")  # each holds a Hub id or a path
_FILE = re.compile(r"(~|\.\.?)?/[^\n{]*\.\w+")
_CODE = re.compile(r"(?P<module>[\w.-]*/[\w./-]+)(?P<attribute>:[\w.]+)")


def public_job(job: Job) -> dict[str, object]:
    """A path within the job's folder starts from there. Of any other, only the name is left."""
    given = job.model_dump(exclude_unset=True, by_alias=True, warnings=False, exclude={"run"})
    return _section(given, "", job.folder)


def _section(section: dict[str, object], key: str, folder: Path) -> dict[str, object]:
    if key == "model" and isinstance(section.get("url"), str):
        section = section | {"url": _ADDRESS}
    return {name: _value(value, name, folder) for name, value in section.items()}


def _value(value: object, key: str, folder: Path) -> object:
    match value:
        case dict():
            return _section(value, key, folder)
        case list():
            return [_value(each, key, folder) for each in value]
        case Path() if value.is_dir() and not value.is_relative_to(folder):
            return _FOLDER
        case Path():
            return _path(str(value), folder)
        case str() if code := _CODE.fullmatch(value):
            return _path(code["module"], folder) + code["attribute"]
        case str() if key in _NAME_KEYS or _FILE.fullmatch(value):
            return _path(value, folder)
        case str():
            return str(value)  # a template file's text is of a class that YAML cannot write
    return value


def _path(text: str, folder: Path) -> str:
    path = Path(os.path.normpath(folder / text))
    if not path.is_relative_to(folder):
        return path.name
    return public_name(str(path.relative_to(folder)) if Path(text).is_absolute() else text)
