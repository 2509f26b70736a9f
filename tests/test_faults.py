from benchmarks.faults import RESUMED, kills, play_round


def test_kills_and_full_disks_leave_the_dataset_of_an_unbroken_run(tmp_path, monkeypatch):
    monkeypatch.delenv("_PIPELINE_INLINE", raising=False)
    struck = play_round(tmp_path, seed=2)
    assert struck["full disk"] and struck[RESUMED] and kills(struck) >= 7
