import json
from dataclasses import replace

from pipeline.job import Output
from pipeline.outputs import DatasetInfo, OutputRow, write_output
from pipeline.steps.exports.splits import split_of


def records(rows):
    return (OutputRow(row) for row in rows)


def write(path, rows, facts=None, limited=False, **options):
    spec = Output.model_validate({"path": path, **options})
    if spec.split:
        rows = (replace(row, split=split_of(str(n), spec.split)) for n, row in enumerate(rows))
    return write_output(spec, rows, facts or DatasetInfo(), spec.run_folder, limited)


def chat(messages, reasoning=None, **parts):
    """The parts of a conversation that is one line."""
    last = {"at": len(messages) - 1, "reasoning": reasoning, "given": False}
    return {"messages": messages, "turns": [last], **parts}


def numbers(count):
    return records({"n": n} for n in range(count))


def contents(path):
    """The bytes of a file, or of each file in a folder."""
    files = [each for each in (path, *path.rglob("*")) if each.is_file()]
    return {str(file.relative_to(path)): file.read_bytes() for file in files}


def load(path):
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


def system(text):
    return {"role": "system", "content": text}


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def function(name, **properties):
    parameters = {"type": "object", "properties": properties}
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


TIDES = function("tides", port={"type": "string"}, day={"type": "string"})
CLOCK = function("clock", zone={"type": "integer", "minimum": -12})
