from pipeline.inputs import open_input
from pipeline.job import Input


def source(folder, **spec):
    return open_input(Input.model_validate(spec), folder)


def read(folder, name, content, **spec):
    """Save `content` and read it: each row's columns, or its error."""
    path = folder / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return [row.error or row.columns for row in source(folder, path=path, **spec).rows()]
