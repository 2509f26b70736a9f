"""What a trainer's own loader makes of a dataset."""

import json
from types import SimpleNamespace

import jinja2
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from pipeline.outputs import DatasetInfo, OutputRow, writers
from tests.conftest import ROOT
from tests.inputs.helpers import source
from tests.outputs.helpers import (
    CLOCK,
    TIDES,
    assistant,
    chat,
    function,
    records,
    system,
    user,
    write,
)

CALL = {"type": "function", "function": {"name": "tides", "arguments": {"day": "2031-05-06"}}}
CALLED = [assistant("") | {"tool_calls": [CALL]}, {"role": "tool", "content": "4"}]
ROWS = [
    {"messages": [user("Q\u2028"), assistant("A")], "tools": [CLOCK]},
    {"messages": [system("Be dry."), user("Tide?"), *CALLED, assistant("4 m")], "tools": [TIDES]},
    {"messages": [user("Well?"), assistant("No")], "tools": [function("wait"), CLOCK]},
]


class Tokenizer:
    """Shows what a chat template is given, the order of keys included."""

    def apply_chat_template(self, messages, tools, return_dict):
        return json.dumps({"messages": messages, "tools": tools})


def chats(count):
    return (OutputRow({}, parts=chat(ROWS[0]["messages"])) for _ in range(count))


@pytest.mark.parametrize("output_format", ["chat", "jsonl", "parquet"])
def test_mlx_lm_gets_whole_conversations(tmp_path, monkeypatch, output_format):
    from mlx_lm.tuner.datasets import load_dataset

    monkeypatch.setattr(writers, "_GROUP_ROWS", 1)
    folder = tmp_path / "set"
    written = write(
        folder, (OutputRow(row, parts=chat(**row)) for row in ROWS), format=output_format
    )
    assert all("mlx_lm.lora" in notice for notice in written.notices)
    through_datasets = {"path": str(folder), "train_split": "train", "valid_split": "train"}
    through_datasets["config"] = {"cache_dir": str(tmp_path / "cache")}
    ways = [{"hf_dataset": through_datasets}, {"data": folder}]
    for way in ways[:1] if output_format == "parquet" else ways:
        train, _, _ = load_dataset(SimpleNamespace(train=True, test=False, **way), Tokenizer())
        assert [train.process(row)[0] for row in train] == [json.dumps(row) for row in ROWS]


def test_mlx_lm_learns_every_turn_and_nothing_else_with_mask_prompt(project):
    from mlx_lm.tuner.datasets import load_dataset

    class Letters:
        """A token for each character."""

        def apply_chat_template(self, messages, **given):
            return template.render(messages=messages, **given)

    (environment := jinja2.Environment()).filters["tojson"] = json.dumps
    template = environment.from_string((ROOT / "jobs/smollm2-tools.jinja").read_text())
    project.write("sea.py", "def tide(hour: int):\n    return 'High'")
    project.input([{"turns": ["[[say Hello.]]", '[[call tide {"hour": 6}]]']}])
    project.run(tools="sea:tide")
    (row,) = project.rows()
    project.run(output={"path": "out/rows", "format": "chat", "each_turn": True})
    flags = {"data": project.folder / "out/rows", "train": True, "test": False, "mask_prompt": True}
    train, _, _ = load_dataset(SimpleNamespace(**flags), Letters())
    lines = [train.process(line) for line in train]
    assert all('"name": "tide"' in text.partition("<|im_end|>")[0] for text, _ in lines)
    assert [text[offset:].removesuffix("<|im_end|>\n") for text, offset in lines] == [
        "Hello.",
        '<tool_call>[{"name": "tide", "arguments": {"hour": 6}}]</tool_call>',
        row["response"][1],
    ]


def test_datasets_gets_whole_pairs(tmp_path):
    from datasets import load_dataset

    halves = {"chosen": [assistant("Yes")], "rejected": [assistant("No")]}
    pairs = [{"prompt": row["messages"][:-1], **halves, "tools": row["tools"]} for row in ROWS]
    facts, rows = DatasetInfo(conversational=True), (OutputRow({}, parts=pair) for pair in pairs)
    write(tmp_path / "set", rows, facts, format="preference", score="s")
    loaded = load_dataset(str(tmp_path / "set"), cache_dir=str(tmp_path / "cache"))
    assert list(loaded["train"]) == pairs


def test_parquet_holds_json_only_where_a_struct_would_change_a_conversation(tmp_path):
    swapped = function("tides", day={"type": "string"}, port={"type": "string"})
    rows = [
        {"messages": ROWS[0]["messages"], "same": [TIDES], "body": {"tools": [tool]}}
        for tool in (TIDES, swapped)
    ]
    write(path := tmp_path / "a.parquet", records(rows))
    messages, same, body = pq.read_schema(path).types
    assert pa.types.is_struct(messages.value_type) and pa.types.is_struct(same.value_type)
    assert body.field("tools").type.value_type == pa.json_()
    read = [row.columns for row in source(tmp_path, path=path).rows()]
    assert json.dumps(read) == json.dumps(rows)


def test_the_remedy_for_a_small_split_satisfies_mlx_lm(tmp_path):
    from mlx_lm.lora import CONFIG_DEFAULTS
    from mlx_lm.tuner.datasets import load_local_dataset
    from mlx_lm.tuner.trainer import iterate_batches

    def first_batch(size):
        _, valid, _ = load_local_dataset(tmp_path / "set", None, SimpleNamespace())
        return next(iterate_batches([([1, 2], 0)] * len(valid), size, 8))[0]

    default, sizes = CONFIG_DEFAULTS["batch_size"], set()
    for count in range(17, 20):
        written = write(tmp_path / "set", chats(count), format="chat", split={"valid": 0.2})
        sizes.add(rows := written.rows["valid"])
        if rows >= default:
            assert not written.notices and len(first_batch(default)) == default
            continue
        (notice,) = written.notices
        assert "valid.jsonl has" in notice and f"--batch-size {rows}," in notice
        assert len(first_batch(rows)) == rows
        with pytest.raises(ValueError, match="at least batch_size"):
            first_batch(default)
    assert {default - 1, default} <= sizes


def test_only_a_dataset_that_mlx_lm_could_read_is_too_small_for_it(tmp_path):
    assert not write(tmp_path / "a", records(ROWS), columns=["tools"]).notices
    (notice,) = write(tmp_path / "b", records(ROWS), columns=["messages"]).notices
    assert "train.jsonl has 3 rows" in notice and "add rows" in notice


def test_check_foresees_a_small_split(project):
    project.input([str(n) for n in range(20)])
    output = {"path": "out/rows", "format": "chat", "prompt": "{{ prompt }}", "completion": "A"}
    project.job(steps=[{"keep": "true"}], output=output | {"split": {"test": 0.1}})
    assert "test.jsonl will have about 2 rows" in project.cli("check").stderr
    assert "mlx_lm" not in project.cli("check", "--set", "output.split.test=0.5").stderr


@pytest.mark.parametrize(
    ("columns", "gist"), [(["prompt"], "SFTTrainer fails"), (["prompt", "completion"], "not mess")]
)
def test_columns_that_a_trainer_takes_for_the_conversation_are_named(tmp_path, columns, gist):
    (notice,) = write(tmp_path / "set", chats(4), format="chat", columns=columns).notices
    assert gist in notice
