"""The package's optional libraries, and the command that installs them."""

import shlex
import sys
from pathlib import Path

from pipeline.feedback.errors import JobError


class MissingExtra(JobError):
    """Its message ends with the command."""


def install_command(extra: str) -> str:
    """For this interpreter. Given only the name, pip finds the copy that is installed."""
    checkout = Path(__file__).parents[2]
    package = ["-e", str(checkout)] if (checkout / "pyproject.toml").exists() else ["pipeline"]
    package[-1] += f"[{extra}]"
    return shlex.join([sys.executable, "-m", "pip", "install", *package])
