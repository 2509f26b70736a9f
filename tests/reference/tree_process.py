"""Runs cases on another version of the package, which the interpreter might not work with."""

import json
import sys
from pathlib import Path

import pipeline
from tests import fakes
from tests.reference import runs
from tests.reference.jobs import Case

_FUNNEL = ("step", "in", "out", "filtered", "failed", "skipped", "rounds")


class _OpenUsage(fakes.Usage):
    """It has no slots, so the fake engine can set fields that an older tree lacks."""


def serve():
    fakes.Usage = _OpenUsage
    for line in sys.stdin:
        case, folder = json.loads(line)
        print(json.dumps(outcome(Case(**case), Path(folder))), flush=True)


def outcome(case, folder):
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
        "rejected": sorted(map(_unworded, ran["rejected"]), key=json.dumps),  # in no set order
        "funnel": [[each.get(name) for name in _FUNNEL] for each in summary["funnel"]],
        "rows": summary["rows"],
        "metrics": json.loads(json.dumps(summary["metrics"])),
        "generated": summary["requests"]["generated"],
        "calls": ran["calls"],
    }


def _unworded(rejected):
    """A release may word a reason anew."""
    return rejected | {"reason": None}
