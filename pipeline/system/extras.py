"""The package's optional libraries, and the command that installs them."""

import shlex
import sys
from collections.abc import Iterable
from importlib.util import find_spec
from pathlib import Path

from pipeline.feedback.errors import JobError


class MissingExtra(JobError):
    """Its message ends with the command."""


def are_installed(modules: Iterable[str]) -> bool:
    return all(map(find_spec, modules))


def require(extra: str, modules: Iterable[str], purpose: str) -> None:
    """`purpose` begins the message, as in "reading a PDF"."""
    if not are_installed(modules):
        raise MissingExtra(f"{purpose} needs the `{extra}` extra. Run: {install_command(extra)}")


def install_command(extra: str) -> str:
    """For this interpreter. Given only the name, pip finds the copy that is installed."""
    checkout = Path(__file__).parents[2]
    package = ["-e", str(checkout)] if (checkout / "pyproject.toml").exists() else ["pipeline"]
    package[-1] += f"[{extra}]"
    return shlex.join([sys.executable, "-m", "pip", "install", *package])
