"""The failures that reach a user as a message instead of a traceback."""


class PipelineError(Exception):
    """A failure whose message is complete: it names the cause and, where it can, the fix."""


class JobError(PipelineError):
    """The job, a whole input file or the command line is wrong. Exit code 2."""


class RunError(PipelineError):
    """The run could not go on. Finished rows are safe. Exit code 1."""
