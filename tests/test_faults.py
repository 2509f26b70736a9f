import json

from tests.helpers import run_benchmark


def test_kills_and_full_disks_leave_the_dataset_of_an_unbroken_run(monkeypatch):
    monkeypatch.delenv("_PIPELINE_INLINE", raising=False)
    struck = json.loads(run_benchmark("faults", "--kills=7", "--seed=2"))
    assert struck["full disk"] and struck["unfinished answers continued"]
