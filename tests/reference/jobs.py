"""Makes a job, its input and a way to run it, from a seed."""

import random
import re
from dataclasses import dataclass, field, replace
from itertools import takewhile

from tests.reference.model import PICTURES, SHAKY, SPOILED, UNIQUE, WORDS, WORDY

FUNCTIONS = "tests.reference.functions"
SCHEMA = {
    "type": "object",
    "properties": {"score": {"type": "integer"}, "tags": {"type": "array"}},
    "required": ["score", "tags"],
}
INPUT_COLUMNS = {"x": "number", "maybe": "number", "text": "text", "items": "list"}
FORMS = ("choices", "choices", "schema", "text", "text", "turns", "tools")  # of a generating step
ASKING_KEYS = {"prompt", "turns", "python", "while"}  # of the steps that may ask the model
MAY_BE_OPTIONAL = {"generate", "set", "python", "explode", "chunk", "collect"}
GROUP_KEYS = {"best", "vote", "collect"}
PIECES_KEYS = {"explode", "chunk"}
MOST_GROWTH = 24  # roughly, the rows that one input row may become
WEIGHTS = {
    "generate": 6,
    "set": 2,
    "python": 2,
    "join": 2,
    "keep": 2,
    "dedup": 1,
    "cap": 1,
    "explode": 3,
    "chunk": 1,
    "while": 2,
    "best": 3,
    "vote": 3,
    "collect": 3,
    "measure": 2,
}
# What a job may generate and then throw away, and the forms of the step that generates it.
WASTES = {
    "late filter": FORMS,
    "cap": FORMS,
    "vote": ("choices", "choices", "choices", "schema", "text"),
    "filter of an answer": ("text", "text", "text", "text", "schema", "schema", "schema", "tools"),
}
# A beginning of the answer can settle the first of each, and never the second.
TEXT_CLAUSES = (
    [
        "@ | length < 12",
        "@ | length <= 9",
        "14 > @ | length",
        "@ | length < 4 + 5 * x",
        "@ | length < 1 + 9 * maybe",
        "@ | wordcount <= 2",
        "@ | wordcount < x + 2",
        "@ | trim | length < 11",
        "_meta.@.completion_tokens < 5",
        "_meta.@.completion_tokens <= 3",
        '"ash" not in @',
        '"ash" not in @ | lower',
        '"elm" not in @ | lower',
        '"r b" not in @',
        'not "birch" in @',
        "text not in @",
        "@.split() | length < 3",
        '"ASH" not in @ | upper',
        '"elm " not in @ | trim',
        'not @.startswith("ash b")',
        'not ["elm", "cedar"] | select("in", @) | list',
    ],
    [
        "@ | length > 7",
        "@ | wordcount != 1",
        "@ | wordcount == 3",
        "(@ | length < 9 or x > 1)",
        "not (@ | length < 9)",
        '"elm" in @',
        '@ not in "ash birch cedar"',
        'not @.endswith("ash")',
        'not ["elm", "cedar"] | reject("in", @) | list',
        '@.split("ash") | last | length < 9',
        '"a" not in @.split()',
        '"ash" not in @[-3:]',
        '@ | replace("birch", "") | length < 5',
        "@ | length % 4 < 2",
        "_meta.@.completion_tokens > 3",
        '_meta.@.finish_reason == "stop"',
    ],
)
OBJECT_CLAUSES = (
    [
        "@.score > 0",
        "@.score > 1",
        "@.score != 1",
        "@.score == x",
        "@.score >= maybe",
        '@["score"] in [1, 21]',
        "2 // @.score > 0",
        "(@.score == 0 or x > 2)",
        "_meta.@.completion_tokens < 20",
    ],
    [
        "@.tags | length > 0",
        "(@.score > 1 or @.tags | length > 0)",
        "@ | length == 2",
        '"ash" in @ | tojson',
    ],
)
# With filters that 0.2.0 lacked. Only a limit that the input gives can stop an answer.
NEWER_CLAUSES = {
    "text": [
        r"@ | regex_findall('\b[ae]\w+') | length < 2",
        r"@ | regex_replace('(\w)\w+ ', '\1') | length < 7",
        "'ash' not in @ | regex_replace('ash (.)', 'elm')",
        "@ | tokens('./bytes') < 12",
        "@ | length < text | tokens('./bytes')",
        "@ | length < [4, 9, 30] | shuffle | first",
        "@.split() | shuffle(seed=id) | first != 'ash'",
        "@.split() | zip(items) | length < 2",
        "@ | from_json(default=x) > 0",
    ],
    "object": [
        r"@.score | regex_findall('\d') | length < 2",
        "@.score | tokens('./bytes') < 2",
        "@.score | string | from_json > 0",
        "[@.score, 1] | shuffle | first > 0",
        "[@.score, 1] | shuffle(seed=id) | first > 0",
        "[@.score] | zip(items) | map('sum') | sum > 1",
    ],
}
INPUT_CLAUSES = ["x > 0", "x != 2", "x % 2", "maybe", "maybe > 0", "2 // x > 0", '"ash" in text']


@dataclass
class Case:
    steps: list
    rows: list
    keys: dict = field(default_factory=dict)  # the job's other keys
    window: int | None = None  # the requests that the engine asks for at a time
    stops: list = field(default_factory=list)  # the answers after which each run is interrupted
    order: int = 0  # seeds the order of the answers
    batch_size: int | None = None
    waste: str | None = None  # what it was made to throw away, as a key of `WASTES`
    outputs: list = field(default_factory=list)  # which it is also run with, in place of its own

    def job(self, **settings):
        """`settings` go under `run`."""
        job = {"model": "./model", "steps": self.steps} | self.keys
        job["input"] = {"path": "in.jsonl"} | self.keys.get("input", {})
        job["output"] = {"path": "out.jsonl"} | self.keys.get("output", {})
        job["run"] = {"max_error_rate": 1, "batch_size": self.batch_size or "auto"} | settings
        return job


def make_case(seed, is_portable=False):
    """A portable case has only what 0.2.0 had, and nothing that the changelog says has changed."""
    rng = random.Random(seed)
    writer = Writer(rng, is_portable)
    scope = Scope(dict(INPUT_COLUMNS))
    waste = rng.choice([None, None, None, *WASTES, *WASTES])
    if waste:
        rows = [make_row(rng, number) for number in range(rng.randint(2, 9))]
        steps = writer.wasteful_steps(waste, scope)
    else:
        rows = [make_row(rng, number) for number in range(rng.randint(1, 6))]
        steps = writer.steps(rng.randint(1, 7), scope)

    keys = {}
    if writer.chance(0.6 if waste == "vote" else 0.2):
        keys["output"] = writer.output(scope)
    if writer.chance(0.15):
        keys["target"] = rng.randint(1, 5)
    elif writer.chance(0.25) and not is_portable:
        by = writer.target_by(steps, scope, keys.get("output", {}))
        keys["target"] = {"rows": rng.randint(1, 3), "by": by}
    if writer.chance(0.1):
        keys["input"] = {"limit": rng.randint(1, 4)}
    if not is_portable and writer.chance(0.2):
        keys["input"] = keys.get("input", {}) | {"shuffle": rng.choice([True, 0, 1, 2])}
    window = rng.choice([1, 2, 3, 8, None, None, None])
    stops = [rng.randrange(12) for _ in range(rng.choice([0, 0, 0, 0, 1, 1, 2]))]
    batch_size = rng.choice([1, 1, 1, 2, 2, 4, 8, None])
    outputs = writer.outputs(steps, scope, keys) if writer.chance(0.3) and not is_portable else []
    # A chat or a pair would hold the images, in a shape that the reference does not know.
    has_shapes = any("format" in each for each in (*outputs, keys.get("output", {})))
    if writer.chance(0.3) and not is_portable and not has_shapes:
        add_images(rng, steps, rows)
    return Case(steps, rows, keys, window, stops, seed, batch_size, waste, outputs)


def add_images(rng, steps, rows):
    """To steps that keep no transcript."""
    for row in rows:
        row["picture"] = rng.choice([*PICTURES, *PICTURES, list(PICTURES), None, "lost.png"])
    for step in all_steps(steps):
        if "prompt" in step and "tools" not in step and rng.random() < 0.7:
            step["images"] = rng.sample(["picture", "picture", PICTURES[0]], rng.randint(1, 2))


def all_steps(steps):
    for step in steps:
        yield from all_steps(step.get("steps", []))
        yield step


def names_of(steps):
    return [step["name"] for step in all_steps(steps) if "name" in step]


def make_row(rng, number):
    return {
        "id": f"r{number}",
        "x": rng.randrange(4),
        "maybe": rng.choice([None, 0, 1, 2]),
        "text": " ".join(rng.choices(WORDS, k=rng.randint(1, 4))),
        "items": [rng.randrange(3) for _ in range(rng.choice([0, 1, 2, 2, 3, 3]))],
    }


@dataclass
class OpenSplit:
    columns: dict  # as they were before it
    size: int
    bounds_best: bool


@dataclass
class Scope:
    """What a step may use, where it stands."""

    columns: dict  # the type of each
    splits: list = field(default_factory=list)  # those that it may close
    loops: int = 0
    growth: int = 1
    after_best_sample: bool = False

    def open(self, size, is_samples=False):
        bounds_best = is_samples or self.after_best_sample
        self.splits.append(OpenSplit(dict(self.columns), size, bounds_best))
        self.growth *= size
        self.after_best_sample = False

    def close(self):
        split = self.splits.pop()
        self.growth //= split.size
        return split


class Writer:
    """Writes steps that a job may have. Their expressions fail for some rows."""

    def __init__(self, rng, is_portable):
        self.rng = rng
        self.is_portable = is_portable
        self.count = 0
        self.branches = self.chance(0.2)  # whether several rows may come out of a loop's round
        self.has_twins = self.branches  # whether two rows may have one id and sample number
        self.is_conditional = False  # whether the step that is being written has a `when`
        self.answers = set()  # the columns whose latest step generates
        self.is_plain = False  # whether steps seldom have the keys that forbid a saving
        self.spoils = self.chance(0.3)  # whether answers may loop or be cut

    def chance(self, share):
        return self.rng.random() < share

    def steps(self, count, scope):
        steps = []
        while len(steps) < count:
            [kind] = self.rng.choices(list(WEIGHTS), list(WEIGHTS.values()))
            if step := self.step(kind, scope):
                steps.append(step)
        return steps

    def wasteful_steps(self, waste, scope):
        """A generating step and one that throws some of it away, among others that may matter."""
        was_plain = self.is_plain
        self.is_plain = self.chance(0.6)
        steps = self.some_steps(scope)
        n = self.rng.choice([3, 5, 6, 7] if waste == "vote" else [1, 1, 1, 2, 4, 6])
        form = self.rng.choice(WASTES[waste])
        steps.append(self.step("generate", scope, n=n, form=form))
        answer = steps[-1]["name"]
        steps += self.some_steps(scope)
        if waste == "late filter":
            steps.append(self.step("keep", scope, first=self.rng.choice(INPUT_CLAUSES)))
        elif waste == "filter of an answer":
            steps.append(self.step("keep", scope, first=self.answer_clause(scope, answer)))
        else:
            if self.chance(0.3):
                steps.append(self.step("keep", scope))
            steps.append(self.step(waste, scope))
        steps += self.some_steps(scope)
        self.is_plain = was_plain
        return [step for step in steps if step]

    def some_steps(self, scope):
        return self.steps(self.rng.choice([0, 0, 0, 0, 1, 1, 2]), scope)

    def has_option(self, share):
        """Whether a step gets a key that may forbid a saving."""
        return self.chance(share / 4 if self.is_plain else share)

    def step(self, kind, scope, **wishes):
        """None where that kind of step cannot stand."""
        self.count += 1
        share = 0.2
        if kind == "collect" or (kind in ("best", "vote") and scope.loops and not self.branches):
            share = 0
        when = {"when": self.condition(scope)} if self.has_option(share) else {}
        self.is_conditional = bool(when)
        step = getattr(self, f"write_{kind}")(scope, bool(when or scope.loops), **wishes)
        if step and kind in MAY_BE_OPTIONAL and not self.is_portable and self.has_option(0.15):
            step["optional"] = True
        return step and step | when

    def name(self, scope, kind, may_replace):
        """Add a column, or replace one of the same type."""
        same = [name for name, each in scope.columns.items() if each == kind]
        name = f"c{self.count}"
        if may_replace and same and self.chance(0.4):
            name = self.rng.choice(same)
        scope.columns[name] = kind
        self.answers.discard(name)
        return name

    def target_by(self, steps, scope, output):
        """It reads the input, or a number that is made before the model is first asked.

        The members of a group may not differ in it.
        """
        has_groups = "score" in output or any(GROUP_KEYS & set(step) for step in steps)
        ends = ASKING_KEYS | PIECES_KEYS if has_groups else ASKING_KEYS
        early = names_of(takewhile(ends.isdisjoint, steps))
        names = names_of(takewhile({"prompt", "turns"}.isdisjoint, steps))
        made = [name for name in early if scope.columns.get(name) == "number"]
        made = [name for name in made if names.count(name) == 1 and name not in INPUT_COLUMNS]
        if made and self.chance(0.7):
            return self.rng.choice(made)
        choices = {"x % 2": "x", "x": "x", "2 // x": "x", "maybe": "maybe", "id": "id", "'all'": ""}
        return self.rng.choice([by for by, column in choices.items() if column not in names])

    def output(self, scope):
        """Where it leaves a column out, nothing may read that column at all."""
        if self.chance(0.15):
            completion = f"{{{{ {self.value(scope)} }}}} {{{{ _meta.id }}}}, {{{{ _meta.sample }}}}"
            keys = {"prompt": "{{ id }}", "completion": completion, "score": self.number(scope)}
            return {"path": "out", "format": "preference"} | keys
        names = [name for name in scope.columns if self.chance(0.5)]
        return {"columns": ["id", *names, *["_meta"] * self.chance(0.6)]}

    def outputs(self, steps, scope, keys):
        """A target's `by` that a step makes may differ among the members of a pair's group."""
        target = keys.get("target")
        may_pair = not isinstance(target, dict) or target["by"] not in names_of(steps)
        outputs = []
        for number in range(self.rng.randint(1, 3)):
            output = {"path": f"set{number}"}
            answer = f"{{{{ {self.number(scope)} }}}} {{{{ _meta.id }}}}, {{{{ _meta.sample }}}}"
            texts = {"prompt": "{{ _meta.source.line }}", "completion": answer}
            if may_pair and self.chance(0.4):
                output |= texts | {"format": "preference", "score": self.number(scope)}
                if self.chance(0.3):
                    output["by"] = self.number(scope)
            elif self.chance(0.4):
                output |= texts | {"format": "chat"}
            elif self.chance(0.5):
                output["columns"] = {"meta": "_meta", "number": self.number(scope)}
            if not outputs or self.chance(0.5):
                output["where"] = self.condition(scope)
            outputs.append(output)
        return self.rng.sample(outputs, len(outputs))

    # Expressions

    def column(self, scope, *kinds):
        """The latest columns are the likeliest."""
        names = [name for name, kind in scope.columns.items() if kind in kinds]
        return names[-1] if self.chance(0.5) else self.rng.choice(names)

    def number(self, scope):
        if self.chance(0.1):
            return "round" if scope.loops else "_meta.sample"
        name = self.column(scope, "number", "digit", "object", "text", "list")
        value = f"({name} or '0')" if self.is_portable else name  # 0.2.0's filters left no null
        plain = {
            "number": name,
            "digit": f"({value} | int)",
            "object": f"{name}.score",
            "text": f"({value} | wordcount)",
            "list": f"({value} | length)",
        }[scope.columns[name]]
        # In 0.2.0, a plain `default` left null as it was.
        default = "({} | default(1, true))" if self.is_portable else "({} | default(1))"
        forms = ["{}", "{}", "{}", default, default, "(2 // {})"]
        return self.rng.choice(forms).format(plain)

    def condition(self, scope):
        return self.number(scope) + self.rng.choice([" > 0", " < 2", " != 1", " < 3"])

    def clause(self, scope):
        """A part of a `keep`, which reads the input, any column, or an answer as text."""
        answers = [name for name in scope.columns if name in self.answers]
        if answers and self.chance(0.4):
            return self.answer_clause(scope, self.rng.choice(answers))
        return self.rng.choice(INPUT_CLAUSES) if self.chance(0.3) else self.condition(scope)

    def answer_clause(self, scope, name):
        kind = scope.columns.get(name) if name in self.answers else None
        if kind not in ("text", "object"):
            return self.condition(scope)
        if not self.is_portable and self.chance(0.25):
            return self.rng.choice(NEWER_CLAUSES[kind]).replace("@", name)
        settling, other = TEXT_CLAUSES if kind == "text" else OBJECT_CLAUSES
        clause = self.rng.choice(settling if self.chance(0.75) else other)
        if self.is_portable and kind == "text":  # 0.2.0 took null for a text
            clause = re.sub(r"(?<!_meta\.)@", "(@ or '')", clause)
        return clause.replace("@", name)

    def value(self, scope):
        return self.column(scope, "text", "digit") if self.chance(0.25) else self.number(scope)

    def by(self, scope):
        return self.rng.choice(
            ["'all'", "x % 2", "x % 2", "id", "id", self.value(scope), self.value(scope)]
        )

    def gold(self, scope):
        return {"gold": self.rng.choice(["x", "maybe", "1"])} if self.has_option(0.15) else {}

    # Steps

    def write_generate(self, scope, may_replace, n=None, form=None):
        n = n or self.rng.choice([1, 1, 1, 2, 3])
        if scope.growth * n > MOST_GROWTH:
            n = 1
        form = form or self.rng.choice(FORMS)
        prompt = f"Step {self.count}: {{{{ {self.value(scope)} }}}}"
        # 0.2.0 kept an empty text, and took no answer for a loop.
        if self.chance(0.3) and (form in ("choices", "schema") or not self.is_portable):
            prompt += f" {SHAKY}"
        if self.chance(0.5):
            prompt += f" {WORDY}"
        if self.spoils and self.chance(0.6) and not self.is_portable:
            prompt += f" {SPOILED}"

        step = self.gold(scope)
        if n > 1 or self.chance(0.6):
            prompt += " for {{ _meta.id }}, {{ _meta.sample }}"
            step["sampling"] = {"temperature": 1}
            if n > 1:
                step["sampling"]["n"] = n
                scope.open(n, is_samples=True)
                self.has_twins |= self.is_conditional
            if self.spoils and self.chance(0.3):
                step["sampling"]["max_tokens"] = 22 if form == "schema" else 5
            if not self.has_twins:
                prompt += f" {UNIQUE}"
            if self.chance(0.3):
                step["retries"] = self.rng.randint(0, 1)

        if self.is_portable:  # a stored failure holds only under its own limit
            step["sampling"] = {"max_tokens": 512} | step.get("sampling", {})

        tools = {"tools": [f"{FUNCTIONS}:halve"], "tool_rounds": 2}
        kind, keys = {
            "choices": ("digit", {"prompt": prompt, "choices": ["0", "1", "2"]}),
            "schema": ("object", {"prompt": prompt, "schema": SCHEMA}),
            "text": ("text", {"prompt": prompt}),
            "turns": ("list", {"turns": [prompt, "Go on."]}),
            "tools": ("text", {"prompt": prompt} | tools),
        }[form]
        if form == "turns" and not self.is_portable and self.chance(0.6):
            keys = {"system": prompt, "turns": self.dialogue(scope)}
        name = self.name(scope, kind, may_replace)
        self.answers.add(name)
        if not self.is_portable and self.has_option(0.25):
            step["accept"] = self.answer_clause(scope, name)
        return {"name": name} | keys | step

    def dialogue(self, scope):
        user = {"prompt": "Go on from {{ history | map(attribute='content') | join(', ') }}"}
        turns = {"count": self.rng.choice([3, "x", f"{self.number(scope)} % 4"]), "user": user}
        ends = ["'ash' in history[-1].content", "history | length > 2 * maybe"]
        return turns | {"until": self.rng.choice(ends)} if self.chance(0.6) else turns

    def write_measure(self, scope, may_replace):
        by = {"by": self.by(scope)} if self.chance(0.5) else {}
        return None if self.is_portable else {"measure": self.number(scope)} | by

    def write_set(self, scope, may_replace):
        step = {"set": self.number(scope)} | self.gold(scope)
        return step | {"name": self.name(scope, "number", may_replace)}

    def write_join(self, scope, may_replace):
        if self.is_portable:
            return None
        step = {"join": "joined.jsonl", "key": self.rng.choice(["x", "x", "maybe"])}
        return step | {"name": self.name(scope, "object", may_replace)}

    def write_python(self, scope, may_replace):
        step = {"python": f"{FUNCTIONS}:{self.rng.choice(['checksum', 'checksum', 'double'])}"}
        if not self.is_portable and self.chance(0.5):
            options = {"rounds": self.rng.randrange(3), "step": self.count}
            step = {"python": f"{FUNCTIONS}:debate", "with": options}
        if self.chance(0.3):
            step["concurrency"] = 3
        return step | self.gold(scope) | {"name": self.name(scope, "number", may_replace)}

    def write_keep(self, scope, may_replace, first=None):
        clauses = [first or self.clause(scope)]
        clauses += [self.clause(scope) for _ in range(self.rng.choice([0, 0, 0, 1, 1, 2]))]
        self.rng.shuffle(clauses)
        return {"keep": " and ".join(clauses)}

    def write_dedup(self, scope, may_replace):
        if scope.loops:
            return None
        return {"dedup": f"{{{{ {self.value(scope)} }}}} {{{{ {self.value(scope)} }}}}"}

    def write_cap(self, scope, may_replace):
        return None if scope.loops else {"cap": self.rng.randint(1, 3), "by": self.by(scope)}

    def write_explode(self, scope, may_replace):
        if scope.growth * 2 > MOST_GROWTH:
            return None
        items = self.rng.choice(["items", "[0, 1, 2]", f"[1, {self.number(scope)}]"])
        scope.open(2)
        return {"explode": items, "name": self.name(scope, "number", may_replace)}

    def write_chunk(self, scope, may_replace):
        if scope.growth * 2 > MOST_GROWTH:
            return None
        step = {"chunk": self.column(scope, "text"), "size": self.rng.choice([6, 10])}
        scope.open(2)
        return step | {"name": self.name(scope, "text", True)}

    def write_while(self, scope, may_replace):
        rounds = self.rng.randint(1, 3)
        if scope.loops == 2 or scope.growth * rounds > MOST_GROWTH:
            return None
        inner = Scope(dict(scope.columns), [], scope.loops + 1, scope.growth * rounds)
        before = replace(inner, columns=dict(inner.columns))
        name = f"c{self.count}"
        if self.chance(0.3):
            steps = self.wasteful_steps(self.rng.choice(list(WASTES)), inner)
        else:
            steps = self.steps(self.rng.randint(1, 3), inner)
        while inner.splits:
            self.count += 1
            steps.append(self.closing(inner))
        test = self.rng.choice(["true", self.condition(before), self.condition(inner)])
        scope.columns |= inner.columns
        step = {"while": test, "rounds": rounds, "steps": steps}
        if self.chance(0.4):
            scope.columns[name] = "rounds"
            step["name"] = name
        return step

    def closing(self, scope):
        write = self.rng.choice([self.write_best, self.write_vote, self.write_collect])
        return write(scope, True)

    def grouping(self, scope):
        """The `by` of a group step, or None if it can have no group here."""
        if not scope.loops and self.has_option(0.2):
            return {"by": self.by(scope)}
        return {} if scope.splits else None

    def write_best(self, scope, may_replace):
        step = self.grouping(scope)
        if step is None:
            return None
        step["best"] = self.number(scope)
        if self.chance(0.25):
            step["top"] = self.rng.randint(1, 2)
        elif "by" not in step:
            while scope.splits and not scope.close().bounds_best:
                pass
            scope.after_best_sample = True
        return step

    def write_vote(self, scope, may_replace):
        step = self.grouping(scope)
        if step is None:
            return None
        step |= {"vote": self.value(scope)} | self.gold(scope)
        if "by" not in step:
            scope.close()
        if self.has_option(0.8):
            step["name"] = self.name(scope, "share", may_replace)
        return step

    def write_collect(self, scope, may_replace):
        step = self.grouping(scope)
        if step is None:
            return None
        step["collect"] = self.value(scope)
        if "by" not in step:
            scope.columns = scope.close().columns
        return step | {"name": self.name(scope, "values", may_replace)}
