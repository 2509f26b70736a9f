"""A real Jupyter kernel, driven as a notebook drives it."""

import json
from contextlib import contextmanager

from jupyter_client.manager import start_new_kernel


class Notebook:
    def __init__(self, manager, client):
        self.manager, self.client = manager, client

    def run(self, code, on_output=lambda message: None):
        """Run a cell. Returns the kernel's reply."""
        return self.client.execute_interactive(code, output_hook=on_output, timeout=200)["content"]

    def value(self, code, expression):
        """Run a cell that must succeed, and then evaluate something that JSON can hold."""
        printed = []
        reply = self.run(
            f"{code}\nprint(__import__('json').dumps({expression}))",
            lambda message: printed.append(message["content"]),
        )
        assert reply["status"] == "ok", "\n".join(reply["traceback"])
        text = "".join(each["text"] for each in printed if each.get("name") == "stdout")
        return json.loads(text.splitlines()[-1])


@contextmanager
def notebook(folder):
    manager, client = start_new_kernel(cwd=str(folder))
    try:
        yield Notebook(manager, client)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
