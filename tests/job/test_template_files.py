"""A template may be a file."""

import json

import pytest

import pipeline
from pipeline import JobError


@pytest.fixture
def towns(project):
    project.input([{"town": "Wick"}])
    project.write("prompts/ask.j2", "Where is {{ town }}?\n")
    return project


@pytest.mark.parametrize(
    "keys",
    [
        {"prompt": "prompts/ask.j2"},
        {"prompt": "prompts\\ask.j2\n"},
        {"system": "prompts/ask.j2", "prompt": "Hello"},
        {"messages": [{"role": "user", "content": "prompts/ask.j2"}]},
        {"turns": ["prompts/ask.j2"]},
        {"turns": {"count": 1, "user": {"prompt": "prompts/ask.j2"}}},
    ],
)
def test_a_path_names_a_template_file(towns, keys):
    towns.run(**keys)
    assert towns.requests()[0]["messages"][0]["content"] == "Where is Wick?\n"


@pytest.mark.parametrize(
    ("prompt", "sent"),
    [
        ("Summarise notes.txt", "Summarise notes.txt"),
        ("Summarise prompts/ask.j2", "Summarise prompts/ask.j2"),
        ("{{ town }}.txt", "Wick.txt"),
        ('{{ "notes.txt" }}', "notes.txt"),
        ("word " * 99 + "a.md", "word " * 99 + "a.md"),
        ("my rules.MD", "Be brief."),
    ],
)
def test_words_beside_a_name_are_a_prompt_unless_there_is_such_a_file(towns, prompt, sent):
    towns.write("my rules.MD", "Be brief.")
    towns.run(prompt=prompt)
    assert towns.prompts() == [sent]


@pytest.mark.parametrize("name", ["rules.md", "prompts/my rules.txt", "./my rules.jinja"])
def test_a_missing_file_is_refused(towns, name):
    with pytest.raises(JobError, match=rf"job.yaml:\d+: system: cannot read {name}: .* itself"):
        towns.run(system=name, prompt="Hello")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a\n\n{{ town", "prompt: ask.md:3: unexpected end"),
        ("a\n{town}", "prompt: ask.md:2: {town} has single braces"),
        ("a\n{{ twon }}", "prompt: ask.md:2: twon is undefined; did you mean town"),
        ("\n", "prompt: ask.md is empty"),
    ],
)
def test_a_refusal_names_the_file_and_its_line(towns, text, message):
    towns.write("ask.md", text)
    with pytest.raises(JobError, match=message):
        towns.run(prompt="ask.md")


def test_a_failed_row_names_the_file_and_its_line_but_no_folder(towns):
    towns.write("ask.md", "{{ town }}\n{% if town %}\n{{ town | int }}\n{% endif %}")
    towns.run(prompt=str(towns.folder / "ask.md"))
    assert towns.rejected()[0]["reason"].startswith("ask.md:3: town: 'Wick' is not plainly")


def test_only_an_edit_of_the_text_regenerates(towns):
    text = "Où est\n{{ town }}?\n"
    assert towns.generated(prompt=text) == 1
    for encoding in "utf-8", "utf-8-sig", "utf-16":
        (towns.folder / "ask.txt").write_text(text, encoding, newline="\r\n")
        assert towns.generated(prompt="ask.txt") == 0
    towns.write("ask.txt", "Why {{ town }}?")
    assert towns.generated() == 1 and towns.prompts()[-1] == "Why Wick?"


def test_a_file_can_be_named_on_the_command_line_and_from_python(towns, monkeypatch):
    towns.job(prompt="Hello")
    towns.cli("run", "--set", "prompt=prompts/ask.j2")
    towns.write("other.md", "Why {{ town }}?")
    varied = ["--vary", "prompt=prompts/ask.j2", "--vary", "prompt=other.md", "--json"]
    variants = json.loads(towns.cli("compare", *varied).stdout)["variants"]
    assert [each["generated"] for each in variants] == [0, 1]
    monkeypatch.chdir(towns.folder)
    monkeypatch.setenv("XDG_CACHE_HOME", str(towns.folder / "cache"))
    pipeline.generate([{"town": "Holm"}], model="./model", prompt=towns.folder / "other.md")
    assert towns.prompts() == ["Where is Wick?\n", "Why Wick?", "Why Holm?"]


def test_a_card_holds_the_text_and_not_the_path(towns):
    towns.run(prompt=str(towns.folder / "prompts/ask.j2"), output="out/set")
    card = (towns.folder / "out/set/README.md").read_text()
    assert "Where is {{ town }}?" in card and "ask.j2" not in card


def test_an_outputs_templates_may_be_files(towns):
    output = {"path": "out/set", "format": "chat", "system": "rules.md", "prompt": "prompts/ask.j2"}
    for rules in "Be brief.", "Be kind.":
        towns.write("rules.md", rules)
        towns.run(prompt="Hello", output=output)
        messages = towns.rows("out/set/train.jsonl")[0]["messages"]
        assert [each["content"] for each in messages[:2]] == [rules, "Where is Wick?\n"]
