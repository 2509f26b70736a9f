"""The jobs of `python -m benchmarks.savings` save what they should, on the scripted model."""

from collections import Counter
from dataclasses import replace

import pytest

from benchmarks.savings.jobs import WORKLOADS
from benchmarks.savings.measure import compare_workload
from benchmarks.savings.scripted import scripted_model

# These have a quarter of their rows, in a quarter of the batch. The rest need all of theirs.
SCALED = ["filter", "samples", "vote", "schema", "length", "forbidden", "document", "nothing"]


@pytest.fixture
def model(tmp_path):
    with scripted_model(tmp_path) as name:
        yield name


@pytest.mark.parametrize("name", [*SCALED, "cap", "small"])
def test_a_job_keeps_within_its_limit(model, name):
    workload = WORKLOADS[name]
    if name in SCALED:
        keys = workload.keys | {"run": {"batch_size": 8}}
        workload = replace(workload, rows=workload.rows // 4, keys=keys)
    comparison = compare_workload(workload, model)
    assert comparison.plain.rows and comparison.is_same
    assert any(figure.limit for figure in comparison.figures.values())
    assert not comparison.misses, comparison.figures


def test_a_target_fills_a_rare_value_without_generating_for_the_full_ones(model):
    comparison = compare_workload(WORKLOADS["target"], model)
    assert comparison.is_same
    assert list(Counter(row["kind"] for row in comparison.optimized.rows).values()) == [15] * 4
    assert comparison.optimized.work["requests"] < WORKLOADS["target"].rows / 4
