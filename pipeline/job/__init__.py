"""The job file, as strict pydantic models with every path made absolute."""

from pipeline.job.input import Input
from pipeline.job.job import Job
from pipeline.job.loading import load_job
from pipeline.job.output import Output, Split
from pipeline.job.run import Cluster, RunSpec, Tls

__all__ = ["Cluster", "Input", "Job", "Output", "RunSpec", "Split", "Tls", "load_job"]
