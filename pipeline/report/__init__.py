"""report.html: what a job made and how its runs went, in one file that needs no network."""

from pipeline.report.page import write_report

__all__ = ["write_report"]
