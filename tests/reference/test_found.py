"""The smallest job for each disagreement with the reference that has been found."""

import pytest

from tests.reference import runs
from tests.reference.compare import describe, disagreement
from tests.reference.jobs import Case

ROWS = [{"id": "r0", "x": 2, "items": [0, 1]}, {"id": "r1", "x": 0, "items": [1, 2]}]
PIECES = {"name": "piece", "explode": "items"}
JOBS = {
    "rows that a skipped vote lets pass are each a member of the next vote": [
        PIECES,
        {"name": "inner", "explode": "[0, 1]"},
        {"vote": "1", "when": "0"},
        {"name": "share", "vote": "1 // (piece * inner)"},
    ],
    "with no split open, best chooses within an input row": [
        PIECES,
        {"best": "1", "when": "0"},
        {"best": "piece"},
    ],
    "a closed split that has no winner counts as the member that got furthest": [
        PIECES,
        {"name": "inner", "explode": "[0, 1]"},
        {"name": "half", "set": "1 // inner"},
        {"vote": "none"},
        {"name": "all", "collect": "1"},
    ],
    "a skipped split leaves no null after its collect": [
        {"name": "a", "prompt": "Hi", "sampling": {"temperature": 1, "n": 2}, "when": "0"},
        {"name": "all", "collect": "1"},
    ],
    "a row that fails at a collect under by fails its group": [
        {"name": "all", "collect": "2 // x", "by": "1"},
    ],
    "a closed split is one voter under by": [
        PIECES,
        {"best": "piece"},
        {"name": "again", "explode": "[1, 2]"},
        {"name": "share", "vote": "1", "by": "1"},
    ],
    "a failure in a closed split does not fail a collect under by": [
        PIECES,
        {"best": "1 // piece"},
        {"name": "again", "explode": "[1, 2]"},
        {"name": "all", "collect": "piece", "by": "1"},
    ],
}


@pytest.mark.parametrize("name", JOBS)
def test_a_run_agrees_with_the_reference(name):
    case = Case(JOBS[name], ROWS)
    found = disagreement(case)
    assert not found, describe(case, found)


def test_the_losers_in_the_group_that_fills_a_target_count_alike_in_any_order():
    steps = [
        {"name": "a", "prompt": "{{ id }}", "sampling": {"temperature": 1, "n": 5}},
        {"keep": "x"},
        {"name": "b", "prompt": "Again {{ id }}, {{ _meta.sample }}", "gold": "1"},
        {"vote": "1"},
    ]
    rows = [{"id": f"r{number}", "x": 1 - number % 2} for number in range(5)]
    counted = set()
    for order in range(8):
        with runs.scratch() as folder:
            ran = runs.run(Case(steps, rows, {"target": 3}, order=order), folder)
        counted.add(ran["summary"]["metrics"]["b"]["rows"])
    assert len(counted) == 1


def test_no_sample_is_asked_for_while_pieces_that_would_fill_its_cap_wait_for_room():
    prompt = "{{ id }}, {{ _meta.sample }}"
    steps = [
        {"name": "a", "prompt": prompt, "sampling": {"temperature": 1, "n": 6}},
        {"name": "b", "prompt": f"Again {prompt}"},
        PIECES,
        {"cap": 1, "by": "id"},
    ]
    lists = [[0], [2], [1, 2], [0, 2], [2, 0, 0]]
    rows = [{"id": f"r{number}", "items": items} for number, items in enumerate(lists)]
    for order in range(4):
        case = Case(steps, rows, window=2, order=order)
        found = disagreement(case)
        assert not found, describe(case, found)


def test_a_cap_counts_the_rows_under_way_whatever_their_value_for_the_target():
    sampling = {"temperature": 1, "n": 2}
    steps = [
        {"explode": "[0, 1, 2]", "name": "piece"},
        {"name": "a", "prompt": "{{ _meta.id }}"},
        {"name": "b", "prompt": "{{ _meta.id }}, {{ _meta.sample }}", "sampling": sampling},
        {"cap": 1, "by": "1"},
    ]
    for order in range(4):
        case = Case(steps, [{"id": "r0"}], {"target": {"rows": 3, "by": "piece"}}, order=order)
        found = disagreement(case)
        assert not found, describe(case, found)
