"""`lint-imports` reads only the source, since tests import what its layers may not."""

import re

from tests.helpers import ROOT

IMPORT = re.compile(r"^\s*(from|import) benchmarks\b", re.MULTILINE)


def importers(folder):
    return [file for file in (ROOT / folder).rglob("*.py") if IMPORT.search(file.read_text())]


def test_benchmarks_may_use_the_helpers_of_tests_but_no_test_imports_a_benchmark():
    assert importers("benchmarks")
    assert not importers("tests") + importers("pipeline")
