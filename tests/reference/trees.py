"""Compares this tree's runs with those of another version of the package."""

import json
import os
import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path

from tests.reference import runs
from tests.reference.compare import Disagreement, first_difference, reference
from tests.reference.tree_process import outcome

ROOT = Path(__file__).parents[2]
# The package comes from the other tree, and these helpers from this one.
_CHILD = """
import sys
import pipeline
sys.path.insert(0, sys.argv[1])
from tests.reference import tree_process
tree_process.serve()
"""


class OtherTree:
    def __init__(self, folder):
        folder = Path(folder).resolve()
        if not (folder / "pipeline").is_dir():
            raise SystemExit(f"{folder} has no pipeline package")
        self._child = subprocess.Popen(
            [sys.executable, "-c", _CHILD, str(ROOT)],
            cwd=folder,
            env=os.environ | {"PYTHONPATH": str(folder)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def close(self):
        self._child.communicate()

    def run(self, case, folder):
        print(json.dumps([asdict(case), str(folder)]), file=self._child.stdin, flush=True)
        return json.loads(self._child.stdout.readline())

    def disagreement(self, case):
        if not reference(case):  # versions differ in whether a doomed attempt is tried again
            return None
        with runs.scratch() as folder:
            theirs = self.run(replace(case, stops=[]), folder)
            resumed = outcome(replace(case, stops=[]), folder)
        with runs.scratch() as folder:
            fresh = outcome(case, folder)

        for origin, ours in ("checkpoint", resumed), ("scratch", fresh):
            if found := first_difference(_compared(theirs), _compared(ours)):
                return replace(found, kind=f"{found.kind} from {origin}")
        if resumed.get("generated") or resumed.get("calls"):
            return Disagreement("asked again", [0, []], [resumed["generated"], resumed["calls"]])
        return None


def _compared(ran):
    parts = "error", "dataset", "column order", "rejected", "funnel", "rows", "metrics"
    return {part: ran.get(part) for part in parts}
