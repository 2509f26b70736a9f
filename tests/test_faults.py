from benchmarks.faults import play_round


def test_kills_and_full_disks_leave_the_dataset_of_an_unbroken_run(tmp_path, monkeypatch):
    monkeypatch.delenv("_PIPELINE_INLINE", raising=False)
    struck = play_round(tmp_path, seed=2)
    assert struck["full disk"] and struck.total() - struck["full disk"] >= 6
