"""What goes into `generate`, and what comes back."""

import math
from datetime import datetime

import datasets
import numpy as np
import pandas as pd
import pytest

import pipeline

ECHO = "[[say {{ word }}]]"


def given(result):
    return result.remove_columns(["response", "_meta"])


def test_dicts_keep_their_values_and_order(generate):
    rows = [
        {"word": "b", "count": np.int64(1), "score": math.inf, "any": 1, "note": math.nan},
        {"word": "a", "count": 2, "score": math.nan, "any": "1", "note": "x"},
    ]
    rows[1]["at"] = datetime(2020, 1, 2)
    result = generate(rows, prompt=ECHO)
    first, second = given(result)
    assert first == {"word": "b", "count": 1, "score": math.inf, "any": 1, "note": None, "at": None}
    assert math.isnan(second["score"]) and (second["any"], second["at"]) == ("1", rows[1]["at"])
    assert list(result["response"]) == ["b", "a"]


def test_a_frame_keeps_its_types_and_an_index_that_means_something(generate):
    times = pd.to_datetime(["2020-01-01 00:00:00.000000001", None]).tz_localize("Europe/Paris")
    frame = pd.DataFrame({"word": ["a", "b"], "at": times, "score": np.float32([0.5, np.nan])})
    indexed = generate(frame.set_index("word"), prompt=ECHO)
    pd.testing.assert_frame_equal(given(indexed).to_pandas(), frame)
    binned = frame.assign(bin=pd.cut([1, 9], [0, 5, 10]))
    backwards = given(generate(binned[::-1], prompt=ECHO))
    assert backwards.column_names == [*binned] and list(backwards["bin"]) == ["(5, 10]", "(0, 5]"]


def test_a_shuffled_dataset_keeps_its_order_and_features_even_with_no_row_left(generate):
    features = datasets.Features(
        word=datasets.Value("string"),
        label=datasets.ClassLabel(names=["no", "yes"]),
        extra=datasets.Json(),
    )
    columns = {"word": list("abcd"), "label": [0, 1, 0, 1], "extra": [{"x": 1}, {"y": "z"}] * 2}
    dataset = datasets.Dataset.from_dict(columns, features).select([3, 0, 2])
    result = generate(dataset, prompt=ECHO)
    assert given(result).to_list() == dataset.to_list() and given(result).features == features
    none_kept = generate(dataset, steps=[{"prompt": ECHO}, {"keep": "word == 'z'"}])
    none_given = generate(dataset.select([]), prompt=ECHO, input={"id": "word"})
    for empty in none_kept, none_given:
        assert len(empty) == 0 and given(empty).features == features


def test_failed_rows_are_named_and_can_be_found(generate, capsys):
    result = generate([{"prompt": "fine"}, {"prompt": "[[error]]"}], quiet=False)
    assert [(row["line"], row["row"]["prompt"]) for row in result.rejected] == [(2, "[[error]]")]
    assert (len(result), result.summary["state"]) == (1, "complete")
    assert "refused it" in result.report.read_text()
    shown = capsys.readouterr().err
    assert "2/2" in shown and "1 row failed" in shown and "rows:2, at response" in shown


def test_an_output_is_written_with_its_checkpoint_beside_it(generate, project):
    result = generate([{"word": "a"}], prompt=ECHO, output="out/rows.jsonl")
    assert project.rows() == result.to_list() and result.report.parent == project.run_folder
    assert not (project.folder / "cache" / "pipeline" / "generate").exists()


@pytest.mark.parametrize(
    ("rows", "keys", "message"),
    [
        (["hello"], {}, "rows:1: expected a dict"),
        ([{"a": 1}, {"a": {1}}], {}, "rows:2: column a: a row cannot hold a value of type set"),
        (datasets.DatasetDict(train=None), {}, "rows: give one of this dataset's splits: train"),
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), {}, "rows: two columns are named 'a'"),
        ([{}], {"input": "in.jsonl"}, "input: the rows are the input"),
        ([{}], {"steps": ({"promt": "x"},)}, "steps.0.promt: unknown key; did you mean prompt?"),
    ],
)
def test_a_mistake_names_its_row_or_key(generate, rows, keys, message):
    with pytest.raises(pipeline.JobError) as raised:
        generate(rows, **keys)
    assert str(raised.value).startswith(message)
