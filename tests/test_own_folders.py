"""The tests leave the user's own folders alone."""

import os
import subprocess
import sys

from tests.conftest import ROOT

MEASURE = """
from pipeline.overnight.machine import occupy
from pipeline.system.measurements import measure_once
with occupy():
    measure_once("anything", lambda: 1)
"""
TEST = f"""
import subprocess, sys, tests.conftest
exec({MEASURE!r})
subprocess.run([sys.executable, "-c", {MEASURE!r}], check=True)
subprocess.run([sys.executable, "-c", "from huggingface_hub.constants import *; print(HF_HOME)"])
"""


def test_a_test_and_its_children_write_nothing_at_home_and_find_the_models_there(tmp_path):
    environment = {"HOME": str(tmp_path), "PATH": os.environ["PATH"]}
    said = subprocess.check_output([sys.executable, "-c", TEST], cwd=ROOT, env=environment)
    assert not list(tmp_path.rglob("pipeline"))
    assert said.decode().strip() == str(tmp_path / ".cache/huggingface")
