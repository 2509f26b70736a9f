"""A run gives what the reference gives, and the same dataset when it skips work.

`python -m benchmarks.reference` tries many more jobs.
"""

import pytest

from tests.reference import runs
from tests.reference.compare import describe, disagreement, shrink
from tests.reference.jobs import Case, make_case


@pytest.mark.parametrize("first", range(0, 40, 10))
def test_a_run_agrees_with_the_reference(first):
    for seed in range(first, first + 10):
        case = make_case(seed)
        found = disagreement(case)
        assert not found, f"seed {seed}: {describe(*shrink(case, found))}"


def test_a_small_window_holds_rows_back():
    steps = [{"name": "answer", "prompt": "{{ id }}"}]
    rows = [{"id": f"r{number}"} for number in range(40)]
    with runs.scratch() as folder:
        assert runs.run(Case(steps, rows, window=2), folder)["most_pending"] < 10
