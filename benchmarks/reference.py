"""Runs generated jobs, and prints the smallest that disagree with the reference interpreter.

python -m benchmarks.reference --jobs 20000 --seed 0
python -m benchmarks.reference --jobs 2000 --against FOLDER

Each job runs without `run.optimize` and with it. The last lines count how often work was saved.

With --against, the comparison is with the `pipeline` package in that folder instead. This tree must
give the same results from that one's checkpoint, with nothing asked again, and from scratch. These
jobs avoid what CHANGELOG.md lists, but for the order of a loop's rejected rows under a `target`.
"""

import argparse
import sys
import time
from collections import Counter
from functools import partial

from tests.reference import compare, jobs, trees


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--jobs", type=int, default=1000)
    parser.add_argument(
        "--seed", type=int, default=0, help="the first job's; the next has one more"
    )
    parser.add_argument("--against", help="a folder that holds another version of the package")
    parser.add_argument("--show", type=int, default=3, help="jobs to shrink, for each difference")
    options = parser.parse_args()

    tally: Counter[str] = Counter()
    if options.against:
        check = check_and_count = trees.OtherTree(options.against).disagreement
    else:
        check = compare.disagreement
        check_and_count = partial(check, tally=tally)
    kinds: Counter[str] = Counter()
    for seed in range(options.seed, options.seed + options.jobs):
        case = jobs.make_case(seed, is_portable=bool(options.against))
        found = check_and_count(case)
        if not found:
            continue
        kinds[found.kind] += 1
        if kinds[found.kind] <= options.show:
            print(
                f"seed {seed}, {compare.describe(*compare.shrink(case, found, check))}", flush=True
            )
        else:
            print(f"seed {seed}, {found.kind}", flush=True)
    print(f"{kinds.total()} of {options.jobs} jobs disagree: {dict(kinds)}")
    for what, count in sorted(tally.items()):
        print(f"{count:6} {what}")
    print(f"{time.process_time():.0f} s of CPU time")
    return 1 if kinds else 0


if __name__ == "__main__":
    sys.exit(main())
