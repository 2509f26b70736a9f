"""Whole jobs on a real step loop: a row's document is computed once for all its steps."""

import zlib
from array import array
from collections import deque
from dataclasses import replace

import numpy as np
import pytest

from pipeline.records.requests import Reuse
from pipeline.text.tokenizer import tokenizer_of
from tests.engine.fake_model import FakeLayout, step_loop
from tests.engine.oracle import ask, check_exact, drain, start, text

DOCUMENT = 400  # tokens
LATENCY = 2  # steps that the engine takes before it hears of a row's next request
FORWARD = FakeLayout.forward
ASIDE = {"prompt": "Improve: {{ s0 }}"}
ON_DOCUMENT = [
    {"prompt": "{{ doc }}\nAsk a question."},
    {"prompt": "{{doc}}\nAnswer {{ s0 }}"},
    {"prompt": "{{ doc }}\nJudge {{ s0 }}"},
]


class LateEngine:
    """A step loop over the fake model, which hears from the run late, as a worker's does."""

    def __init__(self, settings):
        (model,) = settings.models
        self.stop = min(tokenizer_of(model).stop_tokens)
        self.loop = step_loop(model, self.logits, step=512, **self.options)
        self.usage = self.loop.usage
        self.notices = list
        self.unfinished = self.loop.unfinished
        self.commands = deque()
        self.steps = 0
        LateEngine.latest = self

    def logits(self, tokens):
        """Letters that depend on the whole KV, for about eight tokens."""
        number = zlib.crc32(array("i", tokens))
        ends = number % 6 == 0 and max(tokens[-2:]) < 26
        return 30.0 * (np.arange(128) == (self.stop if ends else number // 6 % 26))

    @property
    def pending(self):
        return self.loop.pending + len(self.commands)

    def submit(self, requests):
        self.commands.append((self.steps + LATENCY, self.loop.submit, requests))

    def withdraw(self, keys):
        self.commands.append((self.steps + LATENCY, self.loop.withdraw, keys))

    def step(self):
        self.steps += 1
        while self.commands and (self.commands[0][0] < self.steps or not self.loop.pending):
            _, obey, argument = self.commands.popleft()
            obey(argument)
        return self.loop.step()


@pytest.fixture
def run(project, tiny_model, monkeypatch):
    """Runs a job, and returns how often it computed a row's document, on average."""
    monkeypatch.setenv("_PIPELINE_ENGINE", f"{__name__}:LateEngine")
    project.job(model=tiny_model().name)

    def run(steps, rows=20, optimize=True, **options):
        monkeypatch.setattr(LateEngine, "options", {"batch": 8, **options}, raising=False)
        project.input([{"doc": text(DOCUMENT + n % 37, n), "number": n} for n in range(rows)])
        names = (f"s{number}" for number in range(len(steps)))
        steps = [
            {"name": next(names), **each} if {"prompt", "messages"} & set(each) else each
            for each in steps
        ]
        job = project.apart(f"job{len(list(project.folder.glob('*.yaml')))}")
        fed = count_documents(monkeypatch, project.rows("in.jsonl"), tiny_model())
        summary = job.run(steps=steps, run={"optimize": optimize})
        assert not summary["rows"]["failed"]
        run.dataset = (project.folder / job.keys["output"]).read_bytes()
        return len(fed) / rows

    return run


def count_documents(monkeypatch, rows, model):
    """A list that grows whenever the middle of a document is fed."""
    middles = {tuple(tokenizer_of(model).encode(row["doc"][200:208])) for row in rows}
    fed = []

    def forward(layout, feeds, unread=None):
        logits = FORWARD(layout, feeds, unread)
        for feed in feeds:
            for end in range(max(feed.start, 200), min(feed.end, 260)):
                if tuple(feed.kv.tokens[end - 7 : end + 1]) in middles:
                    fed.append(feed)
        return logits

    monkeypatch.setattr(FakeLayout, "forward", forward)
    return fed


def four_steps(aside=1):
    return [*ON_DOCUMENT[:aside], ASIDE, *ON_DOCUMENT[aside:]]


def sampled(step):
    return step | {"sampling": {"n": 3, "temperature": 1}}


@pytest.mark.parametrize("can_truncate", [False, True])
@pytest.mark.parametrize("aside", [1, 2, 3])
def test_a_document_is_computed_once_wherever_another_step_comes(run, aside, can_truncate):
    assert run(four_steps(aside), rows=60, can_truncate=can_truncate) == 1


def test_the_dataset_is_the_same_without_it(run):
    assert run(four_steps(), rows=60, optimize=False, can_truncate=False) > 2
    without = run.dataset
    run(four_steps(), rows=60, can_truncate=False)
    assert run.dataset == without


@pytest.mark.parametrize("at", range(4))
@pytest.mark.parametrize("closed", [False, True])
def test_samples_share_their_rows_document(run, at, closed):
    steps = four_steps()
    steps[at] = sampled(steps[at])
    if closed:
        steps.insert(at + 1, {"best": f"s{at} | length"})
    assert run(steps, rows=40, can_truncate=False) == 1


@pytest.mark.parametrize(
    "step",
    [
        lambda task: {"system": "{{ doc }}", "prompt": task},
        lambda task: {
            "system": "Read.",
            "messages": [{"role": "user", "content": "{{doc}}" + task}],
        },
        lambda task: {"prompt": "{{ doc }}" + task, "choices": ["a", "b"], "probabilities": True},
    ],
)
def test_the_document_may_be_in_any_message_of_any_kind_of_step(run, step):
    assert run([step("Ask"), ASIDE, step("Reply"), step("Judge")], can_truncate=False) == 1


def test_pieces_and_the_step_that_collects_them_share_the_document(run):
    steps = [
        {"name": "piece", "explode": "['a', 'b', 'c']"},
        {"prompt": "{{ doc }}\nOn {{ piece }}"},
        {"name": "all", "collect": "s0"},
        {"prompt": "Join {{ all }}"},
        {"prompt": "{{ doc }}\nJudge {{ s1 }}"},
    ]
    assert run(steps, rows=60, can_truncate=False) == 1


def test_a_loop_computes_the_document_once(run):
    body = [{"name": "draft", "prompt": "{{ doc }}\n{{ round }}: {{ draft or '' }}"}]
    assert run([{"while": "true", "rounds": 3, "steps": body}], can_truncate=False) == 1


@pytest.mark.parametrize(
    "between",
    [[], [{"dedup": "{{ doc }}"}], [{"keep": "number % 5 == 0 and s0"}, {"dedup": "{{ doc }}"}]],
)
@pytest.mark.parametrize(("documents", "most", "batch"), [(24, 1.05, 5), (10, 1.4, 3.5)])
def test_many_rows_in_little_memory(run, between, documents, most, batch):
    """This layout copies a snapshot, so a running row takes the room of two documents."""
    first, *rest = four_steps()
    computed = run([first, *between, *rest], 120, budget=documents * 500, can_truncate=False)
    engine = LateEngine.latest
    assert computed <= most
    assert np.mean([len(feeds) for feeds in engine.loop.layout.passes]) > batch
    engine.step()
    assert not engine.loop.scheduler._prefixes.has_holds


def test_a_prefix_that_is_shorter_than_the_answers_takes_no_rows_place(tiny_model):
    model = tiny_model()
    no_stop = ((min(tokenizer_of(model).stop_tokens), -100),)
    requests = [ask(model, n, text(90, n), max_tokens=60, logit_bias=no_stop) for n in range(16)]
    steps = []
    for reuse in None, Reuse((80,), 0):
        engine = step_loop(model, batch=8, step=512, budget=800, can_truncate=False)
        drain(engine, [replace(request, reuse=reuse) for request in requests])
        steps.append(engine.usage.steps)
    assert steps[1] < 1.1 * steps[0]


@pytest.mark.parametrize("budget", [760, 1000, 1500])
def test_held_kv_gives_way_where_hardly_a_row_fits(run, budget):
    steps = [ON_DOCUMENT[0], {"dedup": "{{ doc }}"}, *four_steps()[1:]]
    run(steps)
    ample = run.dataset
    run(steps, budget=budget, can_truncate=False)
    assert run.dataset == ample


@pytest.mark.parametrize(
    ("family", "attention"),
    [("llama", "shared"), ("llama", "fused"), ("gemma3_text", "shared"), ("qwen3_5", "shared")],
)
def test_a_later_step_starts_from_the_document_and_answers_the_same(tiny_model, family, attention):
    model = tiny_model(family)
    engine = start(model, attention=attention)
    document = text(150)
    first = ask(model, "first", document + "Ask a long question.")
    first = replace(first, reuse=Reuse((len(document),), 0))
    check_exact([first], drain(engine, [first]))
    drain(engine, [ask(model, key, str(key), max_tokens=1) for key in range(40)])
    before = engine.usage.prompt_computed
    later = ask(model, "later", document + "Judge.")
    check_exact([later], drain(engine, [later]))
    assert engine.usage.prompt_computed - before < 30


def test_a_real_tokenizer_may_join_the_documents_end_to_what_follows(smol):
    tokenizer = tokenizer_of(smol)
    document = "The committee met twice, and its report was inter"
    first = ask(smol, 0, document + " Ask.", options={"reuse": Reuse((len(document),), 0)})
    prompt, later = tokenizer.prompts([first, ask(smol, 1, document + "national.")])
    (length,) = tokenizer.reused_lengths(first, prompt)
    assert prompt[:length] == later[:length]
    assert "committee met" in tokenizer.decode(prompt[:length])


@pytest.mark.parametrize("judge", [[], [ASIDE]])
def test_samples_that_are_asked_for_on_demand_share_their_prompt(run, judge):
    column = "s1" if judge else "s0"
    steps = [
        ON_DOCUMENT[0] | {"sampling": {"n": 6, "temperature": 1}},
        *judge,
        {"keep": f"{column}[0] < 'k'"},
        {"cap": 1, "by": "number"},
    ]
    assert run(steps, rows=100, batch=32, can_truncate=False) == 1
