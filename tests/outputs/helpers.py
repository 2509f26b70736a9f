import json

from pipeline.job import Output
from pipeline.outputs import DatasetInfo, Record, write_output


def records(rows):
    return (Record(row, str(number)) for number, row in enumerate(rows))


def write(path, rows, facts=None, **options):
    spec = Output.model_validate({"path": path, **options})
    return write_output(spec, rows, facts or DatasetInfo(), spec.run_folder)


def load(path):
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]
