"""The package's optional libraries, and the command that installs them."""

import shlex
import sys
from importlib.util import find_spec
from pathlib import Path

from pipeline.feedback.errors import JobError


class MissingExtra(JobError):
    """Its message ends with the command."""


def require(extra: str, module: str, user: str) -> None:
    """Raises `MissingExtra` unless a module of the extra is installed. Nothing is imported."""
    if not find_spec(module):
        raise MissingExtra(f"{user} needs the `{extra}` extra. Run: {install_command(extra)}")


def install_command(extra: str) -> str:
    """For this interpreter. Given only the name, pip and uv find the copy that is installed."""
    checkout = Path(__file__).parents[2]
    package = ["-e", str(checkout)] if (checkout / "pyproject.toml").exists() else ["pipeline"]
    package[-1] += f"[{extra}]"
    if not find_spec("pip"):  # uv makes environments without it
        return shlex.join(["uv", "pip", "install", "--python", sys.executable, *package])
    return shlex.join([sys.executable, "-m", "pip", "install", *package])
