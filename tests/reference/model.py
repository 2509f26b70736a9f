"""One made-up model, which the reference asks directly and a run through an engine.

The docs do not say what a request's seed is, so the reference cannot know it. Instead a sampled
prompt names its row and sample, and the answer depends on how often that prompt has been asked.
The engine counts a prompt's different seeds. So a run gets another answer than the reference if it
reuses a seed, or changes one when it resumes.
"""

import json
import random
import signal
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace

from pipeline.records import Answer, Score
from tests import fakes

WORDS = ["ash", "birch", "cedar", "elm"]
SHAKY = "(shaky)"  # in a prompt: some answers are empty, invalid or errors
UNIQUE = "(unique)"  # no two rows ask it side by side, so the times that it is asked can be counted
WORDY = "(wordy)"  # some are cut at max_tokens


@dataclass
class Reply:
    text: str = ""
    calls: list = field(default_factory=list)  # of (name, arguments)
    error: bool = False
    prompt_tokens: int = 0
    tokens: int = 1
    is_cut: bool = False


def transcript(messages):
    return "\n".join(f"{each['role']} {each['content']}" for each in messages)


def reply(prompt, draw, constraint, has_tools):
    rng = random.Random(f"{draw} {prompt}")
    made = Reply(prompt_tokens=len(prompt.split()))
    luck = rng.random() if SHAKY in prompt else 1
    if luck < 0.05:
        return Reply(error=True)
    if luck < 0.35:
        return replace(made, text='{"score": "none"}' if constraint else "")
    if has_tools and rng.random() < 0.5:
        calls = [("halve", {"number": rng.randrange(5)}) for _ in range(rng.randint(1, 2))]
        return replace(made, calls=calls)
    if constraint == "choices":
        return replace(made, text=rng.choice("012"))
    if constraint == "schema":
        tags = rng.choices(WORDS, k=rng.randrange(3))
        return replace(made, text=json.dumps({"score": rng.randrange(3), "tags": tags}))
    words = rng.choices(WORDS, k=rng.randint(1, 3))
    is_cut = WORDY in prompt and rng.random() < 0.3
    return replace(made, text=" ".join(words), tokens=len(words), is_cut=is_cut)


class Model:
    """As the reference sees it."""

    def __init__(self):
        self.asked = Counter()

    def ask(self, messages, step):
        prompt = transcript(messages)
        draw = self.asked[prompt]
        if step.get("sampling", {}).get("temperature") and UNIQUE in prompt:
            self.asked[prompt] += 1
        constraint = next((kind for kind in ("choices", "schema") if kind in step), None)
        return reply(prompt, draw, constraint, "tools" in step)


@dataclass
class Script:
    """What the engines of one job's runs share."""

    rng: random.Random
    by_seed: bool = False  # whether the seed itself decides an answer, as a real model's does
    stop_after: int | None = None  # answers
    seeds: dict = field(default_factory=lambda: defaultdict(list))
    most_pending: int = 0


class Engine(fakes.FakeEngine):
    """Answers a few requests at a time, in random order."""

    script = None

    def __init__(self, settings):
        super().__init__(settings)
        self.batch_size = 10**9

    def step(self):
        script = self.script
        script.most_pending = max(script.most_pending, self.pending)
        count = script.rng.randint(1, max(1, len(self.batch) // 2))
        keys = script.rng.sample(list(self.batch), min(count, len(self.batch)))
        answers = [self.answer(self.batch.pop(key)[0]) for key in keys]
        if script.stop_after is not None:
            script.stop_after -= len(answers)
            if script.stop_after < 0:
                script.stop_after = None
                signal.raise_signal(signal.SIGINT)
                return answers[: script.rng.randint(0, len(answers))]
        return answers

    def answer(self, request):
        if isinstance(request, Score):
            return fakes.answer(request)
        prompt = transcript(request.messages)
        constraint = request.constraint and request.constraint.kind
        made = reply(prompt, self.draw(prompt, request), constraint, bool(request.tools))
        if made.error:
            return Answer(request.key, finish_reason="error", error="the model refused it")
        finish_reason = "length" if made.is_cut else "stop"
        answer = Answer(request.key, made.text, finish_reason, made.prompt_tokens, made.tokens)
        if request.thinking:
            answer = replace(answer, reasoning=f"thinking of {made.text}")
        if not made.calls:
            return answer
        calls = [
            {"id": "", "name": name, "arguments": json.dumps(each)} for name, each in made.calls
        ]
        return replace(answer, text=json.dumps(calls), tool_calls=calls, content="")

    def draw(self, prompt, request):
        if not request.sampling.temperature:
            return 0
        if self.script.by_seed:
            return request.seed
        if UNIQUE not in prompt:
            return 0
        seeds = self.script.seeds[prompt]
        if request.seed not in seeds:
            seeds.append(request.seed)
        return seeds.index(request.seed)
