"""What is checked of an Office file, which is a zip archive, before a library opens it."""

from pathlib import Path
from zipfile import ZipFile

from pipeline.documents.parts import ENCRYPTED, Rejected

MAX_UNPACKED = 512 * 2**20

# Office's older container. It holds both .doc or .xls files and encrypted newer ones.
_COMPOUND_FILE = b"\xd0\xcf\x11\xe0"
_ENCRYPTED_STREAM = "EncryptedPackage".encode("utf-16-le")


def check(path: Path) -> None:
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
