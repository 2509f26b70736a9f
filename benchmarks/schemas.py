"""How exactly the grammars of real JSON Schemas admit valid instances and block invalid ones.

    python -m benchmarks.schemas FILE

Each line of FILE is {"id": ..., "schema": ..., "valid": [...], "invalid": [...]}. A schema goes
the way of one that comes with a row, and `tests/engine/schema_judge.py` says how it is judged. The
exit status is 1 if a target is missed.
"""

import argparse
import json
import sys
from collections import Counter
from pathlib import Path

from pipeline.records import Model
from pipeline.system import hub
from tests.engine.schema_judge import Judge

LEAST_EXACT = 0.96
MOST_SILENT = 0.01


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("file", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args()
    judge, counts = Judge(hub.pin(Model(options.model))), Counter[str]()
    with options.file.open(encoding="utf-8") as lines:
        for case in map(json.loads, lines):
            verdicts = judge.verdicts(case["schema"], case["valid"], case["invalid"])
            counts.update(["schemas", *verdicts])
            if verdicts[-1] != "exact":
                print(case["id"], verdicts[-1], *dict.fromkeys(judge.warnings), file=sys.stderr)
    exact, silent = (counts[k] / counts["schemas"] for k in ("exact", "blocks_valid_silently"))
    print(json.dumps({**counts, "exact_share": round(exact, 4), "silent_share": round(silent, 4)}))
    sys.exit(exact < LEAST_EXACT or silent > MOST_SILENT)


if __name__ == "__main__":
    main()
