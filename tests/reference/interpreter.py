"""The job language, as the docs define it.

Each step takes the list of all rows, in input order, and returns the next list. There is no store,
window or batch, so nothing here can depend on timing. Only templates and the order of a shuffle
are the product's own.

A rejected row stays in the list, since it still counts as a member of its groups. No step
changes it.
"""

import inspect
import json
import pkgutil
import re
import textwrap
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from functools import cache, cmp_to_key
from itertools import takewhile

import jsonschema

import pipeline
from pipeline import records
from pipeline.inputs.shuffling import shuffled
from pipeline.templates import Condition, Expression, RenderError, Template, as_number
from tests.reference.model import JOINED, PICTURES

KINDS = (
    "while",
    "keep",
    "dedup",
    "cap",
    "set",
    "python",
    "join",
    "explode",
    "chunk",
    "best",
    "vote",
    "collect",
    "measure",
)
FILTERED = "filtered"
FAILED = "failed"
COLLECTED = "collected"
HIDDEN = "hidden"  # earlier rows have filled its target, so it has no outcome


class Failure(Exception):
    """Fails one row."""


class NotCovered(Exception):
    """The job meets a rule that is not spelled out here. Its runs are compared with each other."""


@dataclass(frozen=True)
class Row:
    columns: dict
    meta: dict
    place: tuple  # its input row's number, then its number in each split that it has been through
    splits: tuple = ()  # the open ones, the latest last
    status: str | None = None  # of a rejected row
    ended_at: int = 0  # the number of the step that rejected it
    round: int | None = None  # of the innermost loop
    written: frozenset = frozenset()  # the columns that this round has set
    is_best_sample: bool = False  # whether a `best` closed its `n`, and it is not split since
    unit: object = None  # the same in each round of a loop, and new for each member of a split
    quota: str | None = None  # its value under the target, once that is known

    identity = None  # would seed a template's random draws, which the docs do not spell out

    def lookup(self, name):
        return self.as_seen()[name]

    def as_seen(self):
        """What a template or a function sees."""
        rounds = {"round": self.round} if self.round else {}
        return self.columns | rounds | {"_meta": self.meta}

    def as_written(self):
        return self.columns | {"_meta": self.meta}

    def with_column(self, name, value, meta=None, **companions):
        """A column that is replaced takes its `_meta` and its companions with it."""
        stale = (f"{name}_messages", f"{name}_calls")
        columns = self.columns | {key: None for key in stale if key in self.columns}
        new = {name: value} | {f"{name}_{suffix}": each for suffix, each in companions.items()}
        metas = {key: each for key, each in self.meta.items() if key != name}
        if meta:
            metas[name] = meta
        return replace(self, columns=columns | new, meta=metas, written=self.written | set(new))

    def with_meta(self, **fields):
        return replace(self, meta=self.meta | fields)

    def with_nulls(self, names):
        missing = {name: None for name in names if name not in self.columns}
        return replace(self, columns=self.columns | missing)


@dataclass(frozen=True, eq=False)
class Split:
    """One row's division into samples or pieces."""

    parent: Row
    is_samples: bool


@dataclass
class Result:
    kept: list = field(default_factory=list)
    rejected: list = field(default_factory=list)  # of (label, row)
    funnel: dict = field(default_factory=lambda: defaultdict(Counter))
    filled: dict = field(default_factory=dict)  # by value, the place of the last row that it wanted
    scores: dict = field(default_factory=lambda: defaultdict(dict))  # by label, then by unit
    groups: set = field(default_factory=set)  # of (the number of the step that decides, its place)


def interpret(job, inputs, new_model):
    """A model's `ask(messages, step)` gives a reply. Each input row has an `id` of its own.

    What a target hides depends on which earlier rows are kept in the end. So the job is gone
    through again with what the last time showed, until that stays the same.
    """
    if job["output"].get("format"):
        raise NotCovered("an output that is no plain list of rows")
    rows = []
    for number, line in enumerate(lines_taken(job, inputs), 1):
        columns = inputs[line - 1]
        source = {"file": job["input"]["path"], "line": line}
        rows.append(Row(columns, {"id": columns["id"], "sample": 0, "source": source}, (number,)))

    earlier = Result()
    while True:
        result = Interpreter(job, new_model(), earlier).run(rows)
        if result.filled == earlier.filled:
            return result
        earlier = result


def lines_taken(job, inputs):
    """A row's place in a shuffle follows from that row alone, so two at a time can be ordered."""
    seed = job["input"].get("shuffle", False)
    lines = list(range(1, len(inputs) + 1))

    def compare(*pair):
        rows = [records.Row(inputs[line - 1], "", line) for line in pair]
        first, _ = shuffled(rows, 0 if seed is True else seed, None, None)
        return -1 if first.line == pair[0] else 1

    if seed is not False:
        lines.sort(key=cmp_to_key(compare))
    return lines[: job["input"].get("limit")]


class Interpreter:
    def __init__(self, job, model, earlier):
        self.steps = labelled(job["steps"], set())
        self.target = target_of(job)
        self.filtered_columns = columns_in_keeps(self.steps)
        self.model = model
        self.earlier = earlier
        self.result = Result()

    def run(self, rows):
        count = steps_before_quota(self.steps, self.target)
        rows = self.run_steps(self.steps[:count], rows)
        if self.target:
            rows = [self.with_quota(row, self.steps[count:]) for row in rows]
        rows = self.run_steps(self.steps[count:], rows)

        kept = Counter()
        for row in live(rows):
            if row.quota in self.result.filled:
                continue
            self.result.kept.append(row)
            kept[row.quota] += 1
            if self.target and kept[row.quota] == self.target["rows"]:
                self.result.filled[row.quota] = row.place
        return self.result

    def run_steps(self, steps, rows):
        for step in steps:
            counts = self.result.funnel[step["label"]]
            counts["in"] += len(live(rows))
            rows = getattr(self, f"run_{kind_of(step)}")(step, rows)
            counts["out"] += len(live(rows))
        return rows

    def reject(self, step, row, status):
        row = replace(row, status=status, ended_at=step["number"])
        self.result.rejected.append((step["label"], row))
        self.result.funnel[step["label"]][status] += 1
        return row

    def fail(self, step, row):
        if not step.get("optional"):
            return self.reject(step, row, FAILED)
        self.result.funnel[step["label"]]["errors"] += 1
        return row.with_column(step["name"], None, {"error": True}).with_nulls(columns_of(step))

    def applies(self, step, row):
        if "when" not in step or is_true(step["when"], row):
            return True
        self.result.funnel[step["label"]]["skipped"] += 1
        return False

    def each(self, step, rows, change):
        """Change each row that is not rejected, and for which the step's `when` holds."""
        changed = []
        for row in rows:
            try:
                if not row.status:
                    applies = self.applies(step, row)
                    row = change(row) if applies else row.with_nulls(columns_of(step))
            except Failure:
                row = self.fail(step, row)
            changed += row if isinstance(row, list) else [row]
        return changed

    # Steps that add a column

    def run_set(self, step, rows):
        return self.each(
            step, rows, lambda row: row.with_column(step["name"], value(step["set"], row))
        )

    def run_join(self, step, rows):
        def spelled(columns):
            return key(columns.get(step["key"])).strip('"')

        def add(row):
            equal = (each for each in JOINED if spelled(each) == spelled(row.columns) != "null")
            return row.with_column(step["name"], next(equal, None))

        return self.each(step, rows, add)

    def run_python(self, step, rows):
        function = pkgutil.resolve_name(step["python"])

        def call(row):
            try:
                result = function(row.as_seen(), **step.get("with", {}))
                if inspect.isgenerator(result):
                    result = self.answer_asks(result)
            except pipeline.Drop:
                return self.reject(step, row, FILTERED)
            except Exception as error:
                raise Failure from error
            return row.with_column(step["name"], result)

        return self.each(step, rows, call)

    def answer_asks(self, generator):
        def answer(ask):
            return self.ask(ask.keys, [{"role": "user", "content": ask.keys["prompt"]}], [])[1]

        try:
            asked = next(generator)
            while True:
                is_list = isinstance(asked, list)
                asked = generator.send(list(map(answer, asked)) if is_list else answer(asked))
        except StopIteration as stop:
            return stop.value

    def run_generate(self, step, rows):
        n = step.get("sampling", {}).get("n", 1)
        if n == 1:
            return self.each(step, rows, lambda row: self.converse(step, row))

        def sample(row):
            samples = [row.with_meta(sample=row.meta["sample"] * n + number) for number in range(n)]
            return self.each(without_when(step), samples, lambda row: self.converse(step, row))

        return self.split(step, rows, sample, is_samples=True)

    def converse(self, step, row):
        """What `accept` refuses is written anew, with the attempts that are left."""
        may_vary = step.get("sampling", {}).get("temperature") != 0
        attempts = [-1]  # the number of each that has given an answer
        while True:
            answered = self.conversation(step | {"first": max(attempts) + 1}, row, attempts)
            is_last = not may_vary or max(attempts) >= step.get("retries", 2)
            try:
                if is_true(step.get("accept", "true"), answered):
                    return answered
                if is_last:
                    return self.reject(step, answered, FILTERED)
            except Failure:
                if is_last:
                    return self.fail(step, answered)

    def user_messages(self, step, row, messages):
        turns = step.get("turns") or [step["prompt"]]
        if isinstance(turns, list):
            yield from [text(template, row) for template in turns]
            return

        def with_history():
            said = [each for each in messages if each["role"] != "system"]
            return replace(row, columns=row.columns | {"history": said})

        count = value(str(turns["count"]), row)
        if not isinstance(count, int) or count < 1:
            raise Failure
        user = {"sampling": step.get("sampling", {})} | turns["user"]
        for turn in range(count):
            if turn and is_true(turns.get("until", "false"), with_history()):
                return
            asked = [{"role": "user", "content": text(user["prompt"], with_history())}]
            yield self.ask(user, asked, [])[1]

    def conversation(self, step, row, attempts):
        messages = []
        if "system" in step:
            messages.append({"role": "system", "content": text(step["system"], row)})
        replies = []
        calls = []
        meta = Counter()
        for content in self.user_messages(step, row, messages):
            messages.append({"role": "user", "content": content, **images_of(step, row)})
            replies.append(self.take_turn(step, messages, calls, meta, attempts))

        if isinstance(step.get("turns"), dict):
            meta["user_finish_reason"] = "stop"
        if step["first"] and "sampling" not in step:
            meta["retry_temperature"] = 0.7
        companions = {}
        if "tools" in step:
            companions["calls"] = calls
            meta["tool_errors"] += 0
        if "tools" in step or "turns" in step:
            companions["messages"] = messages
        answer = replies if "turns" in step else replies[0]
        return row.with_column(
            step["name"], answer, {"finish_reason": "stop", **meta}, **companions
        )

    def take_turn(self, step, messages, calls, meta, attempts):
        """Answer the last message, after any rounds of tool calls."""
        for _ in range(step.get("tool_rounds", 5) + 1):
            reply, answer = self.ask(step, messages, attempts)
            meta.update(prompt_tokens=reply.prompt_tokens)
            meta.update(completion_tokens=reply.completion_tokens)
            messages.append({"role": "assistant", "content": reply.text})
            if not reply.calls:
                return answer
            tools = {name.partition(":")[2]: pkgutil.resolve_name(name) for name in step["tools"]}
            for name, arguments in reply.calls:
                try:
                    result = tools[name](**arguments)
                except Exception as error:
                    result = str(error)
                    meta["tool_errors"] += 1
                calls.append({"name": name, "arguments": arguments, "result": result})
                content = result if isinstance(result, str) else json.dumps(result)
                messages.append({"role": "tool", "content": content})
        raise Failure

    def ask(self, step, messages, attempts):
        """An empty or invalid answer is tried again, if it was sampled."""
        first = step.get("first", 0)
        is_sampled = first or step.get("sampling", {}).get("temperature", 0) > 0
        retries = step.get("retries", 2) if is_sampled else 0
        for attempt in range(first, 1 + retries):
            attempts.append(attempt)
            reply = self.model.ask(messages, step)
            if reply.finish_reason == "error":
                break
            if reply.finish_reason != "stop":
                raise NotCovered("an answer that is cut or loops")
            if reply.calls:
                return reply, None
            if is_valid(step, reply.text):
                return reply, json.loads(reply.text) if "schema" in step else reply.text
            if reply.text and step.get("name") in self.filtered_columns:
                raise NotCovered("an invalid answer whose beginning may settle a filter")
        raise Failure

    def run_measure(self, step, rows):
        def or_none(source, row):
            try:
                return value(source, row)
            except Failure:
                return None

        def note(row):
            group = or_none(step["by"], row) if "by" in step else ""
            group = "(no value)" if group is None else group
            score = as_number(or_none(step["measure"], row))
            self.result.scores[step["label"]][row.place[0], row.unit] = score, str(group)
            return row

        return self.each(step, rows, note)

    # Filters

    def filter(self, step, rows, passes):
        return self.each(
            step, rows, lambda row: row if passes(row) else self.reject(step, row, FILTERED)
        )

    def run_keep(self, step, rows):
        return self.filter(step, rows, lambda row: is_true(step["keep"], row))

    def run_dedup(self, step, rows):
        return self.keep_first(step, rows, 1, lambda row: text(step["dedup"], row).strip())

    def run_cap(self, step, rows):
        return self.keep_first(step, rows, step["cap"], lambda row: key(value(step["by"], row)))

    def keep_first(self, step, rows, most, key_of):
        seen = Counter()

        def has_room(row):
            seen[key_of(row)] += 1
            return seen[key_of(row)] <= most

        rows = [replace(row, status=HIDDEN) if self.is_hidden(step, row) else row for row in rows]
        return self.filter(step, rows, has_room)

    # The target

    def with_quota(self, row, later_steps):
        """A row that has no value fails in the next step."""
        if row.status:
            return row
        try:
            return replace(row, quota=key(value(self.target["by"], row)))
        except Failure:
            self.result.funnel[later_steps[0]["label"]]["in"] += 1
            return self.reject(later_steps[0], row, FAILED)

    def is_hidden(self, step, row):
        """Whether rows before it have filled its value.

        A member of a group that is still undecided is at its group's place. A `by` group is
        decided before anything is kept, so nothing is hidden from the steps up to it.
        """
        filled_at = self.earlier.filled.get(row.quota)
        if row.status or not filled_at:
            return False
        undecided = [place for number, place in self.earlier.groups if number > step["number"]]
        around = [place for place in undecided if row.place[: len(place)] == place]
        return filled_at < min(around, default=row.place)

    def note_groups(self, step, rows, reach):
        for row in rows:
            if "by" in step:
                place = ()
            elif has_split_as_group(row, reach):
                place = row.splits[reach(row)].parent.place
            else:
                place = row.place[:1]
            self.result.groups.add((step["number"], place))

    # Loops

    def run_while(self, step, rows):
        return self.each(step, rows, lambda row: self.loop(step, row))

    def loop(self, step, outer):
        """The rounds see none of the splits that are open around the loop."""
        first = replace(outer, splits=(), is_best_sample=False)
        first = first.with_nulls(columns_of_round(step["steps"]))
        if "name" in step:
            first = first.with_column(step["name"], [])

        going = [first]
        ended = []
        for number in range(1, step["rounds"] + 1):
            tested, going = going, []
            for row in tested:
                row = replace(row, round=number)
                try:
                    goes_on = not row.status and is_true(step["while"], row)
                except Failure:
                    row = self.reject(step, row, FAILED)
                    goes_on = False
                if goes_on:
                    going += self.run_round(step, row, outer.meta["sample"])
                else:
                    ended.append(row)

        around = {name: getattr(outer, name) for name in ("splits", "round", "is_best_sample")}
        return [replace(row, **around) for row in in_order(ended + going)]

    def run_round(self, step, row, sample):
        """One row comes out, unless a `when` lets more pass the step that closes their split."""
        self.result.funnel[step["label"]][row.round] += 1
        start = replace(row.with_meta(sample=sample), written=frozenset())
        results = []
        for each in self.run_steps(step["steps"], [start]):
            if "name" in step and not each.status:
                made = {name: each.columns[name] for name in each.columns if name in each.written}
                each = each.with_column(step["name"], [*row.columns[step["name"]], made])
            results.append(replace(each, written=row.written | each.written))
        return results

    # Splits

    def run_explode(self, step, rows):
        def items(row):
            found = value(step["explode"], row)
            if not isinstance(found, list):
                raise Failure
            return found

        return self.split_into_pieces(step, rows, items)

    def run_chunk(self, step, rows):
        def pieces(row):
            found = value(step["chunk"], row)
            if not isinstance(found, str):
                raise Failure
            return textwrap.wrap(found, step["size"])  # the texts here have no break but words

        return self.split_into_pieces(step, rows, pieces)

    def split_into_pieces(self, step, rows, values_of):
        def pieces(row):
            made = []
            for number, each in enumerate(values_of(row)):
                piece = row.with_meta(id=f"{row.meta['id']}/{number}")
                made.append(piece.with_column(step["name"], each))
            return made

        return self.split(step, rows, pieces, is_samples=False)

    def split(self, step, rows, members_of, is_samples):
        """A row that is rejected or skipped is the only member of its split."""
        made = []
        for parent in rows:
            members = [parent]
            try:
                if not parent.status and self.applies(step, parent):
                    members = members_of(parent)
                elif not parent.status:
                    members = [parent.with_nulls(columns_of(step))]
                if not members:
                    parent = self.reject(step, parent, FILTERED)
            except Failure:
                members = [self.fail(step, parent)]
                if members[0].status:  # or else the step is optional
                    parent = members[0]
            if parent.status:
                members = [parent]
            splits = (*parent.splits, Split(parent, is_samples))
            for number, member in enumerate(members):
                place = (*parent.place, number)
                made.append(
                    replace(member, place=place, splits=splits, is_best_sample=False, unit=object())
                )
        return made

    # Groups

    def run_best(self, step, rows):
        def score(row):
            found = value(step["best"], row)
            if (number := as_number(found)) is None:
                raise Failure
            return number

        def choose(scores, group):
            ranked = sorted(scores, key=lambda place: -scores[place].value)
            return {place: scores[place].row for place in ranked[: step.get("top", 1)]}

        return self.decide(step, rows, score, choose, reach_of_best)

    def run_vote(self, step, rows):
        def choose(ballots, group):
            cast = [each for each in ballots.values() if each.value is not None]
            if not cast:
                return {}
            [(commonest, votes)] = Counter(key(each.value) for each in cast).most_common(1)
            winner = next(each.row for each in cast if key(each.value) == commonest)
            if "name" in step:
                winner = winner.with_column(step["name"], votes / len(group))
            return {winner.place: winner}

        return self.decide(step, rows, lambda row: value(step["vote"], row), choose, latest_split)

    def decide(self, step, rows, value_of, choose, reach):
        """`choose` is given a group's entries and all its members, and returns the winners."""
        entries = {}
        self.note_groups(step, rows, reach)

        def enter(row):
            group = key(value(step["by"], row)) if "by" in step else None
            entries[row.place] = Entry(row, value_of(row), group)
            return row

        rows = self.each(step, rows, enter)
        rejected = (FILTERED, FAILED, HIDDEN)
        members = [row for row in rows if row.status in rejected or row.place in entries]
        winners = {}
        for group in groups(step, members, reach):
            winners |= choose({row.place: entries[row.place] for row in live(group)}, group)

        decided = []
        for row in rows:
            if row.place in entries:
                row = winners.get(row.place) or self.reject(step, row, FILTERED)
            decided.append(row)
        if "by" in step or "top" in step:
            return decided
        return [row for group in groups(step, decided, reach) for row in closed(group, reach)]

    def run_collect(self, step, rows):
        values = {}
        self.note_groups(step, rows, latest_split)

        def enter(row):
            if "by" in step:
                value(step["by"], row)
            values[row.place] = value(step["collect"], row)
            return row

        rows = self.each(step | {"optional": False}, rows, enter)
        merged = []
        for group in groups(step, rows, latest_split):
            row = next(iter(live(group)), None) if "by" in step else group[0].splits[-1].parent
            if row and not row.status and any(each.status == FAILED for each in group):
                row = self.fail(step, row)
            elif row and not row.status:
                row = row.with_column(step["name"], [values[each.place] for each in live(group)])
            if row:
                merged.append(row)
        if "by" in step:
            places = {row.place for row in merged}
            rest = [row for row in rows if row.place not in places]
            taken = {"status": COLLECTED, "ended_at": step["number"]}
            merged += [row if row.status else replace(row, **taken) for row in rest]
        return in_order(merged)


@dataclass
class Entry:
    """A row's score or vote."""

    row: Row
    value: object
    group: object


def groups(step, rows, reach):
    found = defaultdict(list)
    for row in rows:
        if "by" in step:
            try:
                found[key(value(step["by"], row))].append(row)
            except Failure:  # a rejected row that lacks the columns
                continue
        elif has_split_as_group(row, reach):
            found[row.splits[reach(row)]].append(row)
        else:
            found[row.place[0]].append(row)  # one input row
    return list(found.values())


def has_split_as_group(row, reach):
    return row.splits and (row.round or reach is latest_split or has_samples(row))


def has_samples(row):
    return any(split.is_samples or split.parent.is_best_sample for split in row.splits)


def latest_split(row):
    return len(row.splits) - 1


def reach_of_best(row):
    """The earliest split that a `best` spans."""
    for depth, split in reversed(list(enumerate(row.splits))):
        if split.is_samples or split.parent.is_best_sample:
            return depth
    return 0


def closed(group, reach):
    """What stands for a group once its splits are closed: its winner, or else the furthest."""
    if not group[0].splits:
        return live(group) or [max(group, key=lambda row: row.ended_at)]
    depth = reach(group[0])
    split = group[0].splits[depth]
    left = live(group) or [max(group, key=lambda row: row.ended_at)]
    if len(left) == 1:
        left = [replace(left[0], unit=split.parent.unit)]
    is_best_sample = reach is reach_of_best and split.is_samples
    return [replace(row, splits=split.parent.splits, is_best_sample=is_best_sample) for row in left]


# Outputs


def images_of(step, row):
    """As a message holds them. Each of the step's `images` is a file's name or a column."""
    names = []
    for source in step.get("images", ()):
        given = source if source in PICTURES else row.columns[source]
        names += [given] if isinstance(given, str) else given or []
    if not set(names) <= set(PICTURES):
        raise Failure
    placed = [{"image": records.Image("", name=name), "at": 0} for name in names]
    return {"images": placed} if placed else {}


def write(output, rows):
    """An output's lines, from the rows that got through every step, and how many it fails."""
    lines = {}
    scores = {}
    failed = 0
    for row in rows:
        try:
            if "where" in output and not is_true(output["where"], row):
                continue
            line = line_of(output, row)
            if "score" in output:
                scores[row.place] = score_of(output, row)
        except Failure:
            failed += 1
        else:
            lines[row.place] = line
    if "score" in output:
        return pairs(output, [row for row in rows if row.place in lines], lines, scores), failed
    return list(lines.values()), failed


def line_of(output, row):
    if "format" in output:
        asked = {"role": "user", "content": text(output["prompt"], row)}
        answer = {"role": "assistant", "content": text(output["completion"], row)}
        return {"messages": [asked, answer]}
    if "columns" in output:
        return {name: value(source, row) for name, source in output["columns"].items()}
    return row.as_written()


def score_of(output, row):
    if "by" in output:
        value(output["by"], row)
    number = as_number(value(output["score"], row))
    if number is None:
        raise Failure
    return number


def pairs(output, rows, lines, scores):
    """Each group's highest row with its lowest, in the order of the highest."""
    found = {}
    for group in groups(output, rows, reach_of_best):
        highest = max((row.place for row in group), key=scores.get)
        lowest = min((row.place for row in group), key=scores.get)
        asked, chosen = lines[highest]["messages"]
        _, rejected = lines[lowest]["messages"]
        if scores[highest] != scores[lowest] and chosen != rejected:
            found[highest] = {"prompt": [asked], "chosen": [chosen], "rejected": [rejected]}
    return [found[place] for place in sorted(found)]


# What a job says


def kind_of(step):
    return next((kind for kind in KINDS if kind in step), "generate")


def target_of(job):
    """A plain number is a target of one value."""
    target = job.get("target")
    return {"rows": target, "by": "0"} if isinstance(target, int) else target


def names_in(expression):
    return set(re.findall(r"\w+", expression))


def columns_in_keeps(steps):
    names = set()
    for step in steps:
        names |= names_in(step.get("keep", "")) | columns_in_keeps(step.get("steps", []))
    return names


def steps_before_quota(steps, target):
    """A target's `by` is evaluated as soon as its columns exist, which is before any model step."""
    read = names_in(target["by"]) if target else set()
    early = takewhile(lambda step: kind_of(step) not in ("generate", "python", "while"), steps)
    counts = [count for count, step in enumerate(early, 1) if read & set(columns_of(step))]
    return max(counts, default=0)


def without_when(step):
    return {key: each for key, each in step.items() if key != "when"}


def labelled(steps, taken):
    """A step is called by its name, or else its kind. A later one of that name is `NAME 2`."""
    result = []
    for step in steps:
        label = name = step.get("name", kind_of(step))
        number = 1
        while label in taken:
            number += 1
            label = f"{name} {number}"
        taken.add(label)
        step = step | {"label": label, "number": len(taken)}
        if "steps" in step:
            step["steps"] = labelled(step["steps"], taken)
        result.append(step)
    return result


def columns_of(step):
    """The columns that a step adds."""
    names = columns_of_round(step.get("steps", []))
    if step.get("name") and kind_of(step) not in ("keep", "dedup", "cap", "best", "measure"):
        names.append(step["name"])
    if "tools" in step:
        names.append(f"{step['name']}_calls")
    if "tools" in step or "turns" in step:
        names.append(f"{step['name']}_messages")
    return names


def columns_of_round(steps):
    """Those that are left at its end. A `collect` takes away what was made since its split."""
    names = []
    splits = []  # for each open one: the names before it, and whether a `best` stops at it
    is_best_sample = False
    for step in steps:
        kind = kind_of(step)
        is_samples = step.get("sampling", {}).get("n", 1) > 1
        if is_samples or kind in ("explode", "chunk"):
            splits.append((names, is_samples or is_best_sample))
            is_best_sample = False
        elif kind == "collect":
            names, _ = splits.pop()
        elif kind == "vote":
            splits.pop()
        elif kind == "best" and "top" not in step:
            while splits and not is_best_sample:
                _, is_best_sample = splits.pop()
        names = names + columns_of(step)
    return names


# Values


def live(rows):
    return [row for row in rows if not row.status]


def in_order(rows):
    return sorted(rows, key=lambda row: row.place)


def key(found):
    """Equal for equal values, where 18 is 18.0."""
    if isinstance(found, float) and found.is_integer():
        found = int(found)
    return json.dumps(found, sort_keys=True)


def is_valid(step, answer):
    if "choices" in step:
        return answer in step["choices"]
    if "schema" in step:
        try:
            return jsonschema.Draft202012Validator(step["schema"]).is_valid(json.loads(answer))
        except ValueError:
            return False
    return bool(answer.strip())


def value(source, row):
    return evaluated(Expression, source, row)


def text(source, row):
    return evaluated(Template, source, row)


def is_true(source, row):
    return evaluated(Condition, source, row)


def evaluated(kind, source, row):
    if "| shuffle |" in source:
        raise NotCovered("a random draw")
    try:
        return compiled(kind, source).evaluate(row)
    except RenderError as error:
        raise Failure from error


@cache
def compiled(kind, source):
    template = kind(source, "the reference")
    template.counters["./bytes"] = len  # see `runs.py`
    return template
