"""The release, which `pipeline.__version__` repeats."""

VERSION = "0.3.0"
