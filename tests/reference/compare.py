"""Compares a run with the reference, and shrinks a case on which they disagree."""

import json
from dataclasses import dataclass, replace

import pipeline
from tests.reference import runs
from tests.reference.interpreter import interpret
from tests.reference.model import Model

COUNTS = ("in", "out", "filtered", "failed", "skipped")
COMPANIONS = ("_calls", "_messages")
REQUIRED = {"prompt", "turns", "rounds", "steps", "size", "temperature", "path", "with"}


@dataclass
class Disagreement:
    kind: str
    expected: object
    got: object


def disagreement(case):
    """The first way in which a run differs from the reference, if it does."""
    try:
        with runs.scratch() as folder:
            ran = runs.run(case, folder)
    except pipeline.JobError as error:
        return Disagreement("refused", "a run", str(error))
    except Exception as error:
        return Disagreement(f"raised {type(error).__name__}", "a run", str(error))
    result = interpret(case.job, case.rows, Model())
    return first_difference(_expected(result), _observed(ran, result))


def first_difference(expected, got):
    for kind, wanted in expected.items():
        if wanted == got[kind]:
            continue
        if isinstance(wanted, list):
            missing = [each for each in wanted if each not in got[kind]]
            extra = [each for each in got[kind] if each not in wanted]
            if missing or extra:
                return Disagreement(kind, missing, extra)
        return Disagreement(kind, wanted, got[kind])
    return None


def _expected(result):
    rejected = [
        {"status": row.status, "step": label, "row": _documented(row.as_written())}
        for label, row in result.rejected
    ]
    expected = {
        "dataset": [_documented(row.as_written()) for row in result.kept],
        "rejected": _comparable(rejected, result),
    }
    if not result.last:
        expected["funnel"] = [
            {"step": label}
            | {name: counts[name] for name in COUNTS}
            | {"rounds": [count for name, count in counts.items() if isinstance(name, int)]}
            for label, counts in result.funnel.items()
            if counts["in"]
        ]
        expected["funnel"].sort(key=lambda entry: entry["step"])
    return expected


def _observed(ran, result):
    rejected = [
        {"status": each["status"], "step": each["step"], "row": _documented(each["row"])}
        for each in ran["rejected"]
    ]
    funnel = [
        {"step": entry["step"]}
        | {name: entry.get(name, 0) for name in COUNTS}
        | {"rounds": [count for count in entry.get("rounds", []) if count]}
        for entry in ran["summary"]["funnel"]
        if entry["in"]
    ]
    return {
        "dataset": [_documented(row) for row in ran["kept"]],
        "rejected": _comparable(rejected, result),
        "funnel": sorted(funnel, key=lambda entry: entry["step"]),
    }


def _comparable(rejected, result):
    """The docs give the rejected rows no order."""
    if result.last:
        line = result.last.place[0]
        rejected = [each for each in rejected if each["row"]["_meta"]["source"]["line"] < line]
    return sorted(rejected, key=lambda each: json.dumps(each, sort_keys=True))


def _documented(found):
    """Without the ids of tool calls, which only a hash can give, and the companions of a column
    that was replaced, which may be null or absent."""
    if isinstance(found, list):
        return [_documented(each) for each in found]
    if not isinstance(found, dict):
        return found
    if "role" in found:
        return {"role": found["role"], "content": found["content"]}
    stale = [name for name in found if name.endswith(COMPANIONS) and found[name] is None]
    return {name: _documented(each) for name, each in found.items() if name not in stale}


def shrink(case, check=disagreement):
    """The smallest case found that disagrees in the same way, and how it does."""
    found = check(case)
    while True:
        for smaller in _smaller_cases(case):
            try:
                again = check(smaller)
            except Exception:  # the reference takes its job to be sound
                continue
            if again and _same_way(again, found):
                case, found = smaller, again
                break
        else:
            return case, found


def _same_way(one, other):
    if one.kind == other.kind == "refused":
        return one.got[-25:] == other.got[-25:]
    return one.kind == other.kind


def _smaller_cases(case):
    if case.stops:
        yield replace(case, stops=[])
        yield from (replace(case, stops=stops) for stops in _without_one(case.stops))
    if case.window:
        yield replace(case, window=None)
    for name in case.keys:
        yield replace(case, keys=_without(case.keys, name))
    if len(case.rows) > 1:
        yield from (replace(case, rows=[row]) for row in case.rows)
        yield from (replace(case, rows=rows) for rows in _without_one(case.rows))
    yield from (replace(case, steps=steps) for steps in _smaller_lists(case.steps))


def _smaller_lists(steps):
    yield from (steps[:end] for end in range(1, len(steps)))
    if len(steps) > 1:
        yield from _without_one(steps)
    for first in range(len(steps) if len(steps) > 2 else 0):  # such as a split and what closes it
        yield from (steps[:first] + rest for rest in _without_one(steps[first + 1 :]))
    for index, step in enumerate(steps):
        if "steps" in step:
            yield steps[:index] + step["steps"] + steps[index + 1 :]
        for smaller in _smaller_steps(step):
            yield [*steps[:index], smaller, *steps[index + 1 :]]


def _smaller_steps(step):
    for name in ("when", "gold", "top", "retries", "concurrency", "sampling", "thinking"):
        if name in step:
            yield _without(step, name)
    if "tools" in step:
        yield _without(_without(step, "tools"), "tool_rounds")
    if "by" in step and "cap" not in step:
        yield _without(step, "by")
    if "name" in step and ("vote" in step or "while" in step):
        yield _without(step, "name")
    if "n" in step.get("sampling", {}):
        yield step | {"sampling": _without(step["sampling"], "n")}
        if step["sampling"]["n"] > 2:
            yield step | {"sampling": step["sampling"] | {"n": 2}}
    if step.get("rounds", 1) > 1:
        yield step | {"rounds": step["rounds"] - 1}
    if "steps" in step:
        yield from (step | {"steps": steps} for steps in _smaller_lists(step["steps"]))
    for name in ("when", "while", "keep", "set", "best", "vote", "collect", "by"):
        if step.get(name, "1") not in ("0", "1"):
            yield step | {name: "1"}
            yield step | {name: "0"}


def _without(mapping, name):
    return {key: each for key, each in mapping.items() if key != name}


def _without_one(items):
    return (items[:index] + items[index + 1 :] for index in range(len(items)))


def describe(case, found):
    lines = [f"{found.kind}:", *(f"  - {json.dumps(step)}" for step in case.steps)]
    lines += [f"  row {json.dumps(row)}" for row in case.rows]
    lines.append(f"  keys={case.keys} window={case.window} stops={case.stops} order={case.order}")
    lines.append(f"  expected {json.dumps(found.expected)}")
    lines.append(f"  got      {json.dumps(found.got)}")
    return "\n".join(lines)
