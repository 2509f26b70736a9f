"""`generate` in a real Jupyter kernel, with the fake engine in its own process."""

import os
import re
import signal

from tests import fakes
from tests.api.kernels import notebook
from tests.conftest import ROOT
from tests.workers.helpers import wait_for
from tests.workers.test_supervisor import is_gone

DEFINITIONS = """
import pipeline, pydantic
calls, PETS = [], {"cat"}

class Animal(pydantic.BaseModel):
    legs: int = pydantic.Field(default_factory=lambda: 4)

def is_pet(row):
    calls.append(row["word"])
    return row["word"] in PETS

def describe():
    return pipeline.generate([{"word": "cat"}, {"word": "owl"}], model="./model", steps=[
        {"name": "animal", "prompt": "{{ word }} [[say {}]]", "schema": Animal},
        {"name": "pet", "python": is_pet},
        {"name": "loud", "python": lambda row: row["word"].upper()},
    ]).select_columns(["animal", "pet", "loud"])[0]
"""
ENDLESS = """
rows = [{"prompt": "quick"}, {"prompt": "[[slow]]"}]
steps = [{"sampling": {"max_tokens": 10**6}}, {"name": "one", "python": lambda row: 1}]
pipeline.generate(rows, model="./model", steps=steps, run={"batch_size": 1})
"""


def test_a_notebook(generate, project, monkeypatch):
    monkeypatch.delenv("_PIPELINE_INLINE")
    monkeypatch.setenv("FAKE_STEP_SECONDS", "0.01")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("IPYTHONDIR", str(project.folder / "ipython"))
    cat = {"animal": {"legs": 4}, "pet": True, "loud": "CAT"}
    with notebook(project.folder) as kernel:
        assert kernel.value(DEFINITIONS, "describe()") == cat
        edited = DEFINITIONS.replace("lambda: 4", "lambda: 3")
        assert kernel.value(edited, "describe()['animal']") == {"legs": 3}
        assert kernel.value("PETS = {'owl'}", "describe()['pet']") is False
        assert len(project.requests()) == 2

        def interrupt_halfway(message):
            if re.search(r"1/2\b", str(message["content"])) and not interrupts:
                interrupts.append(kernel.manager.interrupt_kernel())

        interrupts = []
        assert kernel.run(ENDLESS, interrupt_halfway)["ename"] == "KeyboardInterrupt"
        # At one row a batch, these end only if the endless row has left the engine.
        resumed = ENDLESS.replace("[[slow]]", "new").replace("pipeline.gen", "kept = pipeline.gen")
        assert kernel.value(resumed, "kept.summary['requests']") == {"generated": 1, "reused": 1}
        _, load = fakes.read_log(project.log, "load")  # one for each batch size
        assert not is_gone(load["pid"])
        os.kill(kernel.manager.provisioner.pid, signal.SIGKILL)
        wait_for(lambda: is_gone(load["pid"]))
    with notebook(project.folder) as kernel:
        assert kernel.value(DEFINITIONS, "[describe(), calls]") == [cat, []]
    assert len(fakes.read_log(project.log, "load")) == 2
