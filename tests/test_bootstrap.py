"""./bootstrap on make-believe machines, where every installer only notes that it was called."""

import shutil
import subprocess

import pytest

from tests.conftest import ROOT

NOTE = 'echo "$(basename "$0") $*" | head -n 1 >>"$CALLS"'
# An environment's Python, whose pip finds a CPU torch only where the machine says so.
INNER = f"""#!/bin/sh
[ "$1" = -c ] && exit
{NOTE}
case "$*" in *+cpu*) exit $NO_CPU_TORCH ;; esac
"""
MAKE = 'for to; do :; done; mkdir -p "$to/bin"; cp "$INNER" "$to/bin/python"'


@pytest.fixture
def machine(tmp_path):
    checkout, tools, calls = tmp_path / "my checkout", tmp_path / "bin", tmp_path / "calls"
    checkout.mkdir()
    tools.mkdir()
    for name in ("bootstrap", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, checkout)
    for name in ("basename", "cat", "cksum", "cp", "dirname", "grep", "head", "mkdir"):
        (tools / name).symlink_to(shutil.which(name))

    def run(command, system="Linux", old_python=False, no_cpu_torch=False):
        scripts = {
            "inner": INNER,
            "uname": f"echo {system}",
            "sysctl": "echo 1",
            "python3": f'[ "$1" = -c ] && exit {old_python:d}\n{NOTE}\n{MAKE}',
            "uv": f'{NOTE}\n[ "$1" != venv ] || {{ {MAKE}; }}',
            "pipeline": NOTE,
            "pytest": NOTE,
        }
        for name, body in scripts.items():
            (tools / name).write_text(f"#!/bin/sh\n{body}\n")
            (tools / name).chmod(0o755)
        calls.write_text("")
        environment = {"PATH": tools, "CALLS": calls, "INNER": tools / "inner"}
        environment["NO_CPU_TORCH"] = f"{no_cpu_torch:d}"
        subprocess.run([checkout / "bootstrap", *command.split()], env=environment, check=True)
        return calls.read_text()

    return run


def test_it_installs_only_when_something_is_missing(machine):
    first = machine("pipeline run job.yaml")
    assert first.index("+cpu") < first.index(".[all]") < first.index("pipeline run job.yaml")
    assert "uv " not in first
    assert machine("pipeline status") == "pipeline status\n"
    tests = machine("pytest")
    assert ".[all,dev]" in tests and "-m venv" not in tests
    assert machine("pipeline status") == "pipeline status\n"


def test_linux_asks_uv_for_a_cpu_torch_that_pip_cannot_find(machine):
    calls = machine("pytest", no_cpu_torch=True)
    assert calls.index("--torch-backend cpu") < calls.index("--editable")


def test_a_mac_with_an_old_python_gets_a_new_one(machine):
    calls = machine("pytest", system="Darwin", old_python=True)
    assert calls.startswith("uv venv") and "--editable" in calls and "torch" not in calls
