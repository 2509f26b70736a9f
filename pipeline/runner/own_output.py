"""A job may not read what it writes, or the same command would give other rows each time."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from pipeline import inputs, outputs
from pipeline.feedback.errors import JobError
from pipeline.job import Input, Job, Output
from pipeline.outputs.replacing import Backups
from pipeline.runner.run_folder import Folders, is_cached, locate, written_versions

_Reader = tuple[str, Input, inputs.Source]  # with its key in the job


def check_own_output_unread(job: Job, source: inputs.Source) -> None:
    """Raise `JobError` if `input`, a step's own or a table reaches anything that the job writes."""
    if is_cached(job.outputs[0].path):
        return
    folders = locate(job)
    readers = [("input", job.input, source), *_side_inputs(job)]
    reviews = job.reviews_file and job.reviews_file.resolve()
    if reviews in source.real_files:
        raise JobError(
            f"{job.where('input')}: {reviews} holds this job's own verdicts; "
            "read it in another job, or set `reviews` to another file"
        )
    if any(output.path.resolve() == reviews for output in job.outputs):
        raise JobError(f"{job.where('reviews')}: {reviews} is an output too; name another file")
    for number, output in enumerate(job.outputs):
        _check_unread(output, job.where(*job.output_location(number)), folders, readers)


def _check_unread(output: Output, where: str, folders: Folders, readers: list[_Reader]) -> None:
    names = {name for version in written_versions(output, folders) for name in version.files}
    names.update(outputs.file_names_of(output))
    dataset = {(output.path / name).resolve() for name in names}
    for key, spec, reader in readers:
        read = reader.real_files
        # The user's own file in an output folder, such as a test set, may be named.
        names_each_file = key != "input" and spec.path and all(map(Path.is_file, spec.path))
        if read & dataset or (not names_each_file and reader.would_read(output.path)):
            raise JobError(
                f"{where}: {output.path} would be read as input too; "
                f"write it somewhere that `{key}` does not reach"
            )
        # A search leaves these two folders out, but a path or a link may lead into them.
        backups = Backups.of(output)
        if _any_in(read, backups.folder) and reader.would_read(backups.next_copy()):
            raise JobError(
                f"{where}: each copy that it keeps in {backups.folder} would be "
                f"read as input too; name the one that `{key}` should read"
            )
        if _any_in(read, folders.run):
            raise JobError(
                f"{where}: its run folder {folders.run} would be read as input too; "
                f"copy what `{key}` should read out of it, or choose another `output`"
            )


def _side_inputs(job: Job) -> Iterator[_Reader]:
    specs = [(f"tables.{name}", Input(path=[path])) for name, path in job.tables.items()]
    for location, step in job.all_steps():
        for key, spec in step.inputs.items():
            specs.append((".".join(map(str, [*location, key])), spec))
    for key, spec in specs:
        is_on_hub = spec.dataset and not (job.folder / spec.dataset).exists()
        if not is_on_hub:
            with suppress(JobError):  # which is raised where it is read, with its place in the job
                yield key, spec, inputs.open_input(spec, job.folder)


def _any_in(files: set[Path], folder: Path) -> bool:
    real = folder.resolve().parts
    return any(file.parts[: len(real)] == real for file in files)
