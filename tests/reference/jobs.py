"""Makes a job, its input and a way to run it, from a seed."""

import random
from dataclasses import dataclass, field, replace

from tests.reference.model import SHAKY, UNIQUE, WORDS

FUNCTIONS = "tests.reference.functions"
SCHEMA = {
    "type": "object",
    "properties": {"score": {"type": "integer"}, "tags": {"type": "array"}},
    "required": ["score", "tags"],
}
INPUT_COLUMNS = {"x": "number", "maybe": "number", "text": "text", "items": "list"}
MOST_GROWTH = 24  # roughly, the rows that one input row may become
WEIGHTS = {
    "generate": 6,
    "set": 2,
    "python": 2,
    "keep": 2,
    "dedup": 1,
    "cap": 1,
    "explode": 3,
    "chunk": 1,
    "while": 2,
    "best": 3,
    "vote": 3,
    "collect": 3,
}


@dataclass
class Case:
    steps: list
    rows: list
    keys: dict = field(default_factory=dict)  # the job's other keys
    window: int | None = None  # the requests that the engine asks for at a time
    stops: list = field(default_factory=list)  # the answers after which each run is interrupted
    order: int = 0  # seeds the order of the answers

    @property
    def job(self):
        job = {"model": "./model", "output": "out.jsonl", "steps": self.steps} | self.keys
        job["input"] = {"path": "in.jsonl"} | self.keys.get("input", {})
        job["run"] = {"max_error_rate": 1}
        return job


def make_case(seed, asks=True):
    """Without `asks`, no `python` step asks the model, as none could in 0.2.0."""
    rng = random.Random(seed)
    rows = [make_row(rng, number) for number in range(rng.randint(1, 6))]
    steps = Writer(rng, asks).steps(rng.randint(1, 7), Scope(dict(INPUT_COLUMNS)))
    keys = {}
    if rng.random() < 0.25:
        keys["target"] = rng.randint(1, 5)
    if rng.random() < 0.1:
        keys["input"] = {"limit": rng.randint(1, 4)}
    stops = [rng.randrange(12) for _ in range(rng.choice([0, 0, 0, 1, 1, 2]))]
    return Case(steps, rows, keys, rng.choice([1, 2, 3, 8, None]), stops, seed)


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

    def __init__(self, rng, asks):
        self.rng = rng
        self.asks = asks
        self.count = 0
        self.branches = self.chance(0.2)  # whether several rows may come out of a loop's round
        self.has_twins = self.branches  # whether two rows may have one id and sample number
        self.is_conditional = False  # whether the step that is being written has a `when`

    def chance(self, share):
        return self.rng.random() < share

    def steps(self, count, scope):
        steps = []
        while len(steps) < count:
            [kind] = self.rng.choices(list(WEIGHTS), list(WEIGHTS.values()))
            if step := self.step(kind, scope):
                steps.append(step)
        return steps

    def step(self, kind, scope):
        """None where that kind of step cannot stand."""
        self.count += 1
        share = 0.2
        if kind == "collect" or (kind in ("best", "vote") and scope.loops and not self.branches):
            share = 0
        when = {"when": self.condition(scope)} if self.chance(share) else {}
        self.is_conditional = bool(when)
        step = getattr(self, f"write_{kind}")(scope, bool(when or scope.loops))
        return step and step | when

    def name(self, scope, kind, may_replace):
        """Add a column, or replace one of the same type."""
        same = [name for name, each in scope.columns.items() if each == kind]
        name = f"c{self.count}"
        if may_replace and same and self.chance(0.4):
            name = self.rng.choice(same)
        scope.columns[name] = kind
        return name

    # Expressions

    def column(self, scope, *kinds):
        """The latest columns are the likeliest."""
        names = [name for name, kind in scope.columns.items() if kind in kinds]
        return names[-1] if self.chance(0.5) else self.rng.choice(names)

    def number(self, scope):
        if self.chance(0.1):
            return "round" if scope.loops else "_meta.sample"
        name = self.column(scope, "number", "digit", "object", "text", "list")
        plain = {
            "number": name,
            "digit": f"({name} | int)",
            "object": f"{name}.score",
            "text": f"({name} | wordcount)",
            "list": f"({name} | length)",
        }[scope.columns[name]]
        forms = ["{}", "{}", "{}", "({} | default(1))", "({} | default(1))", "(2 // {})"]
        return self.rng.choice(forms).format(plain)

    def condition(self, scope):
        return self.number(scope) + self.rng.choice([" > 0", " < 2", " != 1", " < 3"])

    def value(self, scope):
        return self.column(scope, "text", "digit") if self.chance(0.25) else self.number(scope)

    def by(self, scope):
        return self.rng.choice(["'all'", "x % 2", "id", self.value(scope), self.value(scope)])

    def gold(self, scope):
        return {"gold": self.rng.choice(["x", "maybe", "1"])} if self.chance(0.15) else {}

    # Steps

    def write_generate(self, scope, may_replace):
        prompt = f"Step {self.count}: {{{{ {self.value(scope)} }}}}"
        if self.chance(0.3):
            prompt += f" {SHAKY}"
        step = self.gold(scope)
        if self.chance(0.7):
            prompt += " for {{ _meta.id }}, {{ _meta.sample }}"
            step["sampling"] = {"temperature": 1}
            if self.chance(0.6) and scope.growth * 2 <= MOST_GROWTH:
                step["sampling"]["n"] = self.rng.randint(2, 3)
                scope.open(step["sampling"]["n"], is_samples=True)
                self.has_twins |= self.is_conditional
            if not self.has_twins:
                prompt += f" {UNIQUE}"
            if self.chance(0.3):
                step["retries"] = self.rng.randint(0, 1)
        kind, keys = self.rng.choice(
            [
                ("digit", {"prompt": prompt, "choices": ["0", "1", "2"]}),
                ("digit", {"prompt": prompt, "choices": ["0", "1", "2"]}),
                ("object", {"prompt": prompt, "schema": SCHEMA}),
                ("text", {"prompt": prompt}),
                ("text", {"prompt": prompt}),
                ("list", {"turns": [prompt, "Go on."]}),
                ("text", {"prompt": prompt, "tools": [f"{FUNCTIONS}:halve"], "tool_rounds": 2}),
            ]
        )
        return {"name": self.name(scope, kind, may_replace)} | keys | step

    def write_set(self, scope, may_replace):
        step = {"set": self.number(scope)} | self.gold(scope)
        return step | {"name": self.name(scope, "number", may_replace)}

    def write_python(self, scope, may_replace):
        step = {"python": f"{FUNCTIONS}:{self.rng.choice(['checksum', 'checksum', 'double'])}"}
        if self.asks and self.chance(0.5):
            options = {"rounds": self.rng.randrange(3), "step": self.count}
            step = {"python": f"{FUNCTIONS}:debate", "with": options}
        if self.chance(0.3):
            step["concurrency"] = 3
        return step | self.gold(scope) | {"name": self.name(scope, "number", may_replace)}

    def write_keep(self, scope, may_replace):
        return {"keep": self.condition(scope)}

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
        if not scope.loops and self.chance(0.2):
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
        if self.chance(0.7):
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
