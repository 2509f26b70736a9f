"""The source imports only what pyproject.toml declares, and an extra only where it is needed."""

import ast
import shlex
import sys
import tomllib
from functools import cache
from importlib.metadata import packages_distributions

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from pipeline.system import extras
from tests.conftest import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
# The only places that may import each extra. They are loaded when a job needs them.
PLACES = {
    "cluster": "pipeline/workers/cluster/",
    "documents": "pipeline/documents/readers/",
    "embeddings": ("pipeline/system/embedder.py", "pipeline/steps/dedup/clusters.py"),
    "images": ("pipeline/engine/vision/", "pipeline/text/image_"),
}
NOT_LIBRARIES = {"pipeline", "_typeshed", *sys.stdlib_module_names}

installed = cache(packages_distributions)


def names(requirements):
    return {canonicalize_name(Requirement(each).name) for each in requirements}


def libraries_imported(file):
    modules = set()
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            modules.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            modules.add(node.module)
    return {module.partition(".")[0] for module in modules} - NOT_LIBRARIES


def test_every_import_is_declared():
    undeclared = []
    for file in sorted((ROOT / "pipeline").rglob("*.py")):
        path = file.relative_to(ROOT).as_posix()
        declared = names(PROJECT["dependencies"])
        for extra, place in PLACES.items():
            if path.startswith(place):
                declared |= names(EXTRAS[extra])
        for library in libraries_imported(file):
            providers = installed().get(library, [library])  # a Mac has no numba
            if declared.isdisjoint(map(canonicalize_name, providers)):
                undeclared.append((path, library))
    assert not undeclared


def test_all_is_every_extra_and_the_base_has_none_of_them():
    (everything,) = map(Requirement, EXTRAS["all"])
    assert everything.extras == PLACES.keys() == EXTRAS.keys() - {"all", "dev"}
    for extra in (*PLACES, "dev"):
        assert names(PROJECT["dependencies"]).isdisjoint(names(EXTRAS[extra]))


@pytest.mark.parametrize(
    ("has_pip", "start"),
    [
        (True, [sys.executable, "-m", "pip", "install"]),
        (False, ["uv", "pip", "install", "--python", sys.executable]),
    ],
)
def test_an_extra_is_installed_by_what_made_the_environment(monkeypatch, has_pip, start):
    monkeypatch.setattr(extras, "find_spec", lambda module: has_pip)
    assert shlex.split(extras.install_command("images")) == [*start, "-e", f"{ROOT}[images]"]


@pytest.mark.parametrize("command", ["run", "check", "preview"])
def test_embedding_without_its_extra_is_refused_before_any_request(project, monkeypatch, command):
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    project.input(["a"])
    dedup = {"dedup": "{{ text }}", "embedding": "./model", "similarity": 0.9}
    project.job(steps=[{"name": "text"}, dedup])
    result = project.cli(command)
    assert result.exit_code == 2 and not project.requests()
    assert "needs the `embeddings` extra" in result.stderr and "[embeddings]" in result.stderr
