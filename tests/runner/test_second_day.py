"""Random edits, redos, limits, stops and prunes lose no answer. `DAYS=500` tries more of them."""

import copy
import json
import os
import random
import re
import sqlite3
from contextlib import closing, suppress
from dataclasses import dataclass, field
from itertools import count

import pytest

import pipeline
from tests import fakes

MOVES = 7


@dataclass
class Files:
    """What the user can edit."""

    rows: list
    names: list = field(default_factory=lambda: ["a", "b"])
    words: list = field(default_factory=lambda: ["Ask", "Judge"])
    id: str | None = None
    output: str = "out/rows.jsonl"
    temperature: float = 1.0
    n: int = 1
    shape: str = "plain"
    gold: bool = False

    def write(self, project):
        first, second = self.names
        ask = {"name": first, "prompt": f"{self.words[0]} {{{{ part }}}}"}
        judge = {"name": second, "prompt": f"{self.words[1]} {{{{ {first} }}}}"}
        ask["sampling"] = {"temperature": 1, "n": self.n}
        judge["sampling"] = {"temperature": self.temperature}
        if self.gold:
            judge["gold"] = "key"
        between = {
            "plain": [],
            "dedup": [{"dedup": "{{ key }} {{ part }}"}],
            "group": [{"name": "all", "collect": first, "by": "key | length"}],
        }[self.shape]
        if self.shape == "group":
            judge["prompt"] += " {{ all }}"
        project.input(self.rows)
        project.job(
            input={"path": "in.jsonl"} | ({"id": self.id} if self.id else {}),
            steps=[{"name": "part", "explode": "parts"}, ask, *between, judge],
            output=self.output,
            run={"batch_size": 2},
        )


class Day:
    def __init__(self, project, seed, monkeypatch):
        self.project, self.dice, self.monkeypatch = project, random.Random(seed), monkeypatch
        self.numbers = count()
        self.files = Files([self.new_row() for _ in range(4)])
        self.files.shape = self.dice.choice(["plain", "plain", "dedup", "group"])
        self.files.n = self.dice.choice([1, 2])
        self.stored = set()
        self.run()

    def new_row(self):
        parts = self.dice.choices(["fox", "owl", "elk"], k=self.dice.randint(1, 3))
        return {"key": f"k{next(self.numbers)}", "parts": parts}

    def run(self, *flags):
        """Returns how many answers were generated, having checked that none is gone."""
        self.files.write(self.project)
        result = self.project.cli("run", "--json", *flags)
        assert result.exit_code == 0, result.stderr
        self.check_stored()
        return json.loads(result.stdout)["requests"]["generated"]

    def check_stored(self):
        now = self.read_stored()
        assert now >= self.stored
        self.stored = now

    def read_stored(self):
        found = set()
        for file in self.project.folder.rglob("checkpoint.sqlite"):
            with closing(sqlite3.connect(f"file:{file}?mode=ro", uri=True)) as db:
                for (record,) in db.execute("SELECT record FROM answers"):
                    found.update(re.findall(r" no\d+", record))
        return found

    def dataset(self):
        rows = self.project.rows(self.files.output)
        return [[row[name] for name in ("key", *self.files.names)] for row in rows]

    def edit(self):
        before, dataset = copy.deepcopy(self.files), self.dataset()
        most = self.dice.choice(EDITS)(self)
        if self.dice.random() < 0.3:
            self.stop()
        generated = self.run()
        assert most is None or generated <= most
        edited, edited_dataset = self.files, self.dataset()
        for self.files, expected in (before, dataset), (edited, edited_dataset):
            assert self.run() == 0 and self.dataset() == expected

    def redo(self):
        step = self.dice.choice([*self.files.names, None])
        anew, back = f"--redo={step}", f"--undo-redo={step}"
        if not step:
            anew, back = "--fresh", "--undo-fresh"
        keys = [row["key"] for row in self.files.rows]
        before = self.dataset()
        last = before[-1][0]
        narrowing, reached = self.dice.choice(
            [([], keys), (["--limit=2"], keys[:2]), ([f"--where=key == '{last}'"], [last])]
        )
        self.run(anew, *narrowing)
        self.run()
        if self.files.shape != "group":
            for old, new in zip(before, self.dataset(), strict=True):
                assert (old != new) == (old[0] in reached)
        if self.dice.random() < 0.5:
            assert self.run(back) == 0 and self.dataset() == before

    def stopped_redo(self):
        before = self.dataset()
        self.stop(redo=self.files.names[1])
        self.rename()
        self.run()
        assert all(old[2] != new[2] for old, new in zip(before, self.dataset(), strict=True))

    def stop(self, **flags):
        answer, left = fakes.answer, iter(range(self.dice.randint(0, 6)))

        def answer_or_stop(*arguments):
            if next(left, None) is None:
                raise KeyboardInterrupt
            return answer(*arguments)

        self.files.write(self.project)
        with self.monkeypatch.context() as patch, suppress(KeyboardInterrupt):
            patch.setattr(fakes, "answer", answer_or_stop)
            pipeline.run(self.project.file, **flags)
        self.check_stored()

    def limit(self):
        before = self.dataset()
        self.run(f"--limit={self.dice.randint(1, 3)}")
        assert self.run() == 0 and self.dataset() == before

    def prune(self):
        before = self.dataset()
        limit = self.dice.choice([[], ["--limit=1"], ["--limit=2"]])
        assert self.project.cli("prune", "--yes", *limit).exit_code == 0
        self.stored = self.read_stored()
        assert self.run() == 0 and self.dataset() == before

    # Each edit returns the most that it may cost, if that is known.

    def rename(self):
        self.files.names[self.dice.randrange(2)] = f"s{next(self.numbers)}"
        return 0

    def swap_names(self):
        self.files.names.reverse()
        return 0

    def toggle_id(self):
        self.files.id = None if self.files.id else "key"
        return 0

    def toggle_gold(self):
        self.files.gold = not self.files.gold
        return 0

    def move_output(self):
        self.files.output = self.dice.choice(["out/rows.jsonl", "out/final.jsonl", "v2/rows.jsonl"])
        return 0

    def add_row(self):
        self.files.rows.insert(self.dice.randint(0, 2), row := self.new_row())
        return 2 * self.files.n * len(row["parts"])

    def drop_row(self):
        if len(self.files.rows) > 3:
            self.files.rows.pop(self.dice.randrange(3))
        return 2 if self.files.shape == "group" else 0

    def add_part(self):
        self.dice.choice(self.files.rows)["parts"].insert(0, f"bat{next(self.numbers)}")
        return 2 * self.files.n if self.files.id else None

    def reword(self):
        self.files.words[self.dice.randrange(2)] = self.dice.choice(["Ask", "Judge", "Rate"])

    def change_sampling(self):
        self.files.temperature = self.dice.choice([0, 0.5, 1])
        self.files.n = self.dice.choice([1, 2, 3])


EDITS = [Day.rename, Day.swap_names, Day.toggle_id, Day.toggle_gold, Day.move_output]
EDITS += [Day.add_row, Day.drop_row, Day.add_part, Day.reword, Day.change_sampling]


@pytest.mark.parametrize("seed", range(int(os.environ.get("DAYS", "8"))))
def test_no_answer_is_lost_and_an_undone_edit_is_free(project, never_twice, monkeypatch, seed):
    day = Day(project, seed, monkeypatch)
    moves = [day.edit, day.redo, day.stopped_redo, day.limit, day.prune]
    for move in day.dice.choices(moves, [8, 4, 1, 1, 2], k=MOVES):
        move()
