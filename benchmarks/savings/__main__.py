"""The work that a job takes with `run.optimize`, as a share of the work without it.

    python -m benchmarks.savings [JOB...]
    python -m benchmarks.savings --model HuggingFaceTB/SmolLM2-135M-Instruct
    python -m benchmarks.savings --recipes [synth classify ...]

By default the model is scripted, and the engine's steps are counted in place of seconds. With
--recipes, the jobs are those in jobs/, each on its own model. Of these, `repair` runs the code that
its model writes. The exit status is 1 if two datasets differ, or a figure is over its limit.
"""

import argparse
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks.savings import measure
from benchmarks.savings.jobs import ROOT, WORKLOADS
from benchmarks.savings.scripted import scripted_model

RECIPES = [file.stem for file in sorted(ROOT.glob("jobs/*.yaml"))]
NEEDS_A_MAC = "synth-mac"

Comparisons = Iterator[tuple[str, measure.Comparison]]


def workloads(options: argparse.Namespace) -> Comparisons:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        model = options.model or stack.enter_context(scripted_model(folder))
        # The first run on a machine compiles kernels and measures the model.
        measure.run(partial(measure.write_job, WORKLOADS["nothing"], model, 0.01), optimize=False)
        for name in options.jobs or WORKLOADS:
            workload = WORKLOADS[name]
            comparison = measure.compare_workload(workload, model, options.scale, options.repeats)
            yield f"{name}: {workload.about}", comparison


def recipes(options: argparse.Namespace) -> Comparisons:
    for name in options.jobs or [name for name in RECIPES if name != NEEDS_A_MAC]:
        yield name, measure.compare(partial(measure.copy_recipe, name), options.repeats)


def show(title: str, comparison: measure.Comparison) -> None:
    kept = comparison.plain.summary["rows"]["kept"]
    sameness = "the datasets are the same" if comparison.is_same else "THE DATASETS DIFFER"
    print(title)
    print(f"  {'; '.join([f'{kept:,} rows kept', sameness, *comparison.notes])}")
    for name, figure in comparison.figures.items():
        line = f"  {figure.share:7.1%}  {name}: {figure.part:,g} of {figure.whole:,g}"
        if figure.limit is not None:
            line += f"; at most {figure.limit:.1%}: {'MISSED' if figure.is_missed else 'met'}"
        print(line, flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"of {', '.join(WORKLOADS)}")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--model", help="a real model, in place of the scripted one")
    source.add_argument("--recipes", action="store_true")
    parser.add_argument("--scale", type=float, default=1, help="multiplies each job's rows")
    parser.add_argument("--repeats", type=int, default=1, help="the fastest of so many runs counts")
    options = parser.parse_args()
    known = RECIPES if options.recipes else WORKLOADS
    for name in options.jobs:
        if name not in known:
            parser.error(f"there is no job {name}; choose from {', '.join(known)}")

    has_failed = False
    for title, comparison in recipes(options) if options.recipes else workloads(options):
        show(title, comparison)
        if comparison.misses or not comparison.is_same:
            has_failed = True
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
