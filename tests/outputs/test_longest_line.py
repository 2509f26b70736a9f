"""The longest line of a dataset, against what each trainer makes of it."""

import json
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest
from tokenizers import ByteLevelBPETokenizer, processors

from pipeline.runner import longest_line
from pipeline.steps.tokenizers import Tokenizers
from tests.conftest import ROOT
from tests.outputs.helpers import CLOCK, assistant, user

TEMPLATE = (
    "{{ tools | tojson if tools }}{{ 'Think first.' if enable_thinking }}{% for m in messages %}"
    "{{ raise_exception('no system') if m.role == 'system' }}"
    "[{{ m.role }}]{{ m.content }}</s>{% endfor %}"
)
ROWS = [
    {"q": "tide " * 200, "a": "tide", "b": "boat"},  # the most characters, and few tokens
    {"q": "潮" * 100, "a": "No", "b": "汐" * 20, "tools": [CLOCK]},
]
CHAT = {"path": "out/set", "format": "chat", "prompt": "{{ q }}", "completion": "{{ a }}"}
PAIRS = {"path": "out/set", "format": "preference", "prompt": "{{ q }}"}
PAIRS |= {"chosen": "{{ a }}", "rejected": "{{ b }}"}


@pytest.fixture
def project(project):
    folder = project.folder / "model"
    tokenizer = ByteLevelBPETokenizer()
    special = ["<s>", "</s>", "<think>", "</think>"]
    tokenizer.train_from_iterator(["tide " * 9], special_tokens=special, show_progress=False)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": TEMPLATE}
    config |= {"bos_token": "<s>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    project.input(ROWS)
    project.job(steps=[{"keep": "true"}], output=CHAT)
    return project


def said(result):
    return " ".join(result.output.split())


def tokenizer_of(project):
    from mlx_lm.tokenizer_utils import load

    return load(project.folder / "model")


@pytest.mark.parametrize("columns", [None, {"prompt": "q ~ q", "completion": "b"}])
def test_a_chat_has_the_length_that_mlx_lm_gives_it(project, columns):
    from mlx_lm.tuner.datasets import load_dataset

    found = project.run(output=CHAT | {"columns": columns})["longest_line"]
    options = SimpleNamespace(train=True, test=False, data=project.folder / "out/set")
    train, _, _ = load_dataset(options, tokenizer_of(project))
    first, second = (len(train.process(train[at])[0]) for at in range(2))
    assert first < second == found["tokens"]


def test_a_pair_is_as_long_as_its_prompt_with_its_longer_answer(project):
    tokenizer = tokenizer_of(project)._tokenizer
    row = ROWS[1]
    messages = [user(row["q"]), assistant(row["b"])]
    ids = tokenizer.apply_chat_template(messages, tools=[CLOCK], return_dict=False)
    assert project.run(output=PAIRS)["longest_line"]["tokens"] == len(ids)
    as_text = project.run(output=PAIRS | {"conversational": False})["longest_line"]
    assert as_text["tokens"] == 1 + 3 * 120 + 1


def test_each_dataset_is_printed_with_its_trainers_flag(project):
    project.input([{"q": "潮" * 500, "a": "a", "b": "b"}])
    project.job(output=[CHAT, PAIRS | {"path": "out/pairs"}, "out/all.csv"])
    chat, pairs, table = project.run()["outputs"]
    assert "longest_line" not in table and chat["longest_line"]["tokens"] > 1500
    for command in "run", "export":
        text = said(project.cli(command))
        assert "default, --max-seq-length 2048, is enough" in text
        assert f"needs max_length={pairs['longest_line']['tokens']}, or it cuts at 1,024" in text


def test_of_a_large_dataset_the_likeliest_lines_are_counted(project, monkeypatch):
    whole = project.run()["longest_line"]
    monkeypatch.setattr(longest_line, "COUNTED_BYTES", 1200)
    assert project.run()["longest_line"] == whole | {"counted": 1}
    assert "The longest of its 1 largest line has" in said(project.cli("run"))


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"model": None}, "the job has no model"),
        ({"model": {"name": "m", "url": "http://localhost:1/v1"}}, "model is on a server"),
        ({"model": "./absent"}, "tokenizer cannot be loaded"),
        ({"output": CHAT | {"system": "Be dry."}}, "template refuses a line (no system)"),
    ],
)
def test_no_figure_is_given_that_could_be_wrong(project, keys, cause):
    found = project.run(**keys)["longest_line"]
    assert found["tokens"] is None and cause in found["unknown"]
    assert f"{cause}. mlx_lm.lora cuts at 2,048" in said(project.cli("run"))


def test_it_is_counted_without_mlx(project):
    code = (
        f"import pipeline, sys; summary = pipeline.run({str(project.file)!r})"
        "; assert summary['longest_line']['tokens']"
        "; assert not {'mlx', 'mlx_lm'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)


def test_the_tokenizer_loads_before_the_rows_are_done_and_gives_way_to_ctrl_c(project, monkeypatch):
    went_on = []

    def interrupted(*arguments, **keywords):
        signal.raise_signal(signal.SIGINT)
        went_on.append(True)

    monkeypatch.setattr(Tokenizers, "of_model", interrupted)
    monkeypatch.setenv("FAKE_STEP_SECONDS", "0.01")
    slow = {"prompt": "{{ a }} [[slow]]", "sampling": {"max_tokens": 200}}
    project.job(steps=[slow], output=CHAT)
    assert project.cli("run").exit_code == 130
    assert not went_on and project.status()["rows"]["pending"] == len(ROWS)
