"""./bootstrap on make-believe machines, where every installer only notes that it was called."""

import shutil
import subprocess
import tomllib

import pytest
from packaging.requirements import Requirement

from tests.conftest import ROOT

NOTE = 'echo "$(basename "$0") $*" | head -n 1 >>"$CALLS"'
# An environment's Python, whose pip finds a CPU torch only where the machine says so.
INNER = f"""#!/bin/sh
[ "$1" = -c ] && exit
{NOTE}
case "$*" in *+cpu*) exit $NO_CPU_TORCH ;; esac
"""
MAKE = 'for to; do :; done; mkdir -p "$to/bin"; cp "$INNER" "$to/bin/python"'
# All in /usr/bin or /bin, which is cron's whole PATH.
PROGRAMS = ["basename", "cat", "cksum", "cp", "dirname", "grep", "head", "ln", "mkdir", "rm"]


@pytest.fixture
def checkout(tmp_path):
    folder = tmp_path / "my checkout"
    folder.mkdir()
    for name in ("bootstrap", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, folder)
    return folder


@pytest.fixture
def machine(tmp_path, checkout):
    tools, calls = tmp_path / "bin", tmp_path / "calls"
    tools.mkdir()
    for name in PROGRAMS:
        (tools / name).symlink_to(shutil.which(name))

    def run(command, macos=None, chip="ARM64_T6000", old_python=False, no_cpu_torch=False):
        system = "Darwin" if macos else "Linux"
        scripts = {
            "inner": INNER,
            "uname": f"case $1 in -s) echo {system} ;; -v) echo root:xnu/RELEASE_{chip} ;; esac",
            "sw_vers": f"echo {macos}",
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
    calls = machine("pytest", macos="14.0", old_python=True)
    assert calls.startswith("uv venv") and "--editable" in calls and "torch" not in calls


@pytest.mark.parametrize("has_old_environment", [False, True])
def test_a_macs_environment_is_in_no_dot_folder(machine, checkout, has_old_environment):
    if has_old_environment:
        (checkout / ".venv/bin").mkdir(parents=True)
    for command in "pipeline status", "pytest":  # each installs something
        machine(command, macos="26.1")
        python = (checkout / ".venv/bin/python").resolve(strict=True)
        assert python == checkout / "venv.nosync/bin/python"
        assert machine(command, macos="26.1").split() == command.split()


@pytest.mark.parametrize(
    ("mac", "message"),
    [
        ({"macos": "13.7.1"}, "macOS 14 or later, and this is 13.7.1"),
        ({"macos": "15.5", "chip": "X86_64"}, "Apple silicon"),
    ],
)
def test_a_mac_that_cannot_run_mlx_is_told_before_any_install(
    machine, checkout, capfd, mac, message
):
    with pytest.raises(subprocess.CalledProcessError):
        machine("pytest", **mac)
    assert message in capfd.readouterr().err
    assert not list(checkout.glob("*venv*"))


def test_no_install_gets_the_tvm_ffi_that_crashes_on_a_mac():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    constraints = (ROOT / "constraints.txt").read_text().splitlines()
    for lines in project["dependencies"], constraints:
        (line,) = (each for each in lines if each.startswith("apache-tvm-ffi"))
        assert "0.1.13" not in Requirement(line).specifier
