"""The jobs of `python -m benchmarks.savings` save what they should, on the scripted model.

It fails if a count is over its limit, or if a dataset differs from that without `run.optimize`.
"""

import re

import pytest

from tests.helpers import run_benchmark


@pytest.mark.parametrize(
    "jobs",
    [["filter", "cap", "samples", "vote", "small"], ["schema", "length", "forbidden", "document"]],
)
def test_each_job_keeps_within_its_limit(jobs):
    printed = run_benchmark("savings", *jobs)
    assert printed.count(": met") == len(jobs)
    assert len(re.findall(r"[1-9]\d* rows kept; the datasets are the same", printed)) == len(jobs)


def test_a_target_fills_a_rare_value_without_generating_for_the_full_ones():
    printed = run_benchmark("savings", "target")
    assert "60 rows kept" in printed and "'rare': 15" in printed
    assert int(re.search(r"requests: (\d+) of", printed)[1]) < 150
