"""Compares this tree's runs with those of another version of the package."""

import json
import os
import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path

import pipeline
from tests.reference import runs
from tests.reference.compare import COUNTS, Disagreement, first_difference, reference
from tests.reference.jobs import Case

ROOT = Path(__file__).parents[2]
_FUNNEL = ("step", "rounds", *COUNTS)
# The package comes from the other tree, and these helpers from this one.
_CHILD = """
import sys
import pipeline
sys.path.insert(0, sys.argv[1])
from tests.reference import trees
trees.serve()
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
            resumed = _outcome(replace(case, stops=[]), folder)
        with runs.scratch() as folder:
            fresh = _outcome(case, folder)

        for origin, ours in ("checkpoint", resumed), ("scratch", fresh):
            if found := first_difference(_compared(theirs), _compared(ours)):
                return replace(found, kind=f"{found.kind} from {origin}")
        if resumed.get("generated") or resumed.get("calls"):
            return Disagreement("asked again", [0, []], [resumed["generated"], resumed["calls"]])
        return None


def serve():
    for line in sys.stdin:
        case, folder = json.loads(line)
        print(json.dumps(_outcome(Case(**case), Path(folder))), flush=True)


def _outcome(case, folder):
    run_keys = pipeline.Job.model_fields["run"].annotation.model_fields
    settings = {"optimize": False} if "optimize" in run_keys else {}
    try:
        ran = runs.run(case, folder, runs.script_of(case, by_seed=True), **settings)
    except Exception as error:
        return {"error": f"{type(error).__name__}: {error}"}
    summary = ran["summary"]
    return {
        "dataset": ran["kept"],
        "column order": [list(row) for row in ran["kept"]],
        "rejected": sorted(ran["rejected"], key=json.dumps),  # the docs give them no order
        "funnel": [[each.get(name) for name in _FUNNEL] for each in summary["funnel"]],
        "rows": summary["rows"],
        "metrics": json.loads(json.dumps(summary["metrics"])),
        "generated": summary["requests"]["generated"],
        "calls": ran["calls"],
    }


def _compared(outcome):
    parts = "error", "dataset", "column order", "rejected", "funnel", "rows", "metrics"
    return {part: outcome.get(part) for part in parts}
