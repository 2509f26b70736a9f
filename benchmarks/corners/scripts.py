"""What a user would write in our place, and the programs that drive us where no command does.

Each is called in a process of its own, in its input's folder, and imports only what it needs.
"""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

MAX_TOKENS = 16


def _read(name: str = "in.jsonl") -> Iterator[dict[str, Any]]:
    with Path(name).open() as file:
        yield from map(json.loads, file)


def _write(rows: Iterable[dict[str, Any]], name: str = "out.jsonl") -> None:
    with Path(name).open("w") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def _write_texts(texts: Iterable[str]) -> None:
    _write({"text": text} for text in texts)


def _files() -> list[Path]:
    return sorted(Path("in").iterdir())


# Filters


def filter_in_loop() -> None:
    _write(row for row in _read() if len(row["text"]) > 3)


def filter_with_datasets() -> None:
    import datasets

    rows = datasets.Dataset.from_json("in.jsonl", cache_dir="cache")
    rows.filter(lambda row: len(row["text"]) > 3).to_json("out.jsonl")


def filter_with_pyarrow() -> None:
    import pyarrow.compute as pc
    import pyarrow.parquet as pq

    table = pq.read_table("in.parquet")
    pq.write_table(table.filter(pc.utf8_length(pc.field("text")) > 3), "out.parquet")


# Readers


def read_texts() -> None:
    _write_texts(file.read_text() for file in _files())


def read_workbook() -> None:
    import openpyxl

    rows = openpyxl.load_workbook("in.xlsx", read_only=True, data_only=True).active.values
    names = next(rows)
    _write(dict(zip(names, row, strict=True)) for row in rows)


def read_pdf() -> None:
    import pypdfium2

    _write_texts(page.get_textpage().get_text_range() for page in pypdfium2.PdfDocument("in.pdf"))


def render_pdf() -> None:
    import pypdfium2

    for number, page in enumerate(pypdfium2.PdfDocument("in.pdf")):
        page.render(scale=200 / 72).to_pil().save(f"{number}.jpg", quality=90, subsampling=0)


def read_word() -> None:
    import docx

    _write_texts(["\n\n".join(each.text for each in docx.Document("in.docx").paragraphs)])


def read_slides() -> None:
    import pptx

    slides = pptx.Presentation("in.pptx").slides
    _write_texts(["\n\n".join(shape.text for slide in slides for shape in slide.shapes)])


def read_web_pages() -> None:
    import markdownify

    _write_texts(markdownify.markdownify(file.read_text(), bs4_options="lxml") for file in _files())


def hash_photos() -> None:
    import hashlib

    _write_texts(hashlib.sha256(file.read_bytes()).hexdigest() for file in _files())


def decode_photos() -> None:
    import PIL.Image

    for file in _files():
        PIL.Image.open(file).load()


def copy_photos() -> None:
    """Upright and with no metadata."""
    import PIL.Image
    import PIL.ImageOps

    for file in _files():
        upright = PIL.ImageOps.exif_transpose(PIL.Image.open(file))
        upright.save(file.name, quality=90, subsampling=0)


# Models


def _conversations() -> list[list[dict[str, str]]]:
    return [[{"role": "user", "content": f"Say something on {row['text']}"}] for row in _read()]


def load(function: str, model: str, hidden: str = "") -> None:
    """Only calls a loader of mlx-lm's, on a folder so that it asks no Hub."""
    import sys

    if hidden:
        sys.modules[hidden] = None  # type: ignore[assignment]
    import mlx_lm

    getattr(mlx_lm.utils, function)(model)


def generate_with_mlx_lm(folder: str) -> None:
    import pipeline.engine  # noqa: F401, I001  (it loads the BLAS, before MLX)
    import mlx.core as mx
    import mlx_lm

    model, tokenizer = mlx_lm.load(folder)
    if mx.default_device() == mx.cpu:
        model.set_dtype(mx.float32)  # only that reaches the BLAS
    prompts = [
        tokenizer.apply_chat_template(messages, add_generation_prompt=True)
        for messages in _conversations()
    ]
    _write_texts(mlx_lm.batch_generate(model, tokenizer, prompts, max_tokens=MAX_TOKENS).texts)


def cache_prompt(module: str, *arguments: str) -> None:
    """Runs a command of ours or of mlx-lm's, with the input's texts as its prompt."""
    import runpy
    import sys

    prompt = " ".join(row["text"] for row in _read())
    sys.argv[1:] = *arguments, "--prompt", prompt, "--prompt-cache-file", "prompt.safetensors"
    runpy.run_module(module, run_name="__main__")


def ask_server(url: str, concurrency: str) -> None:
    from concurrent.futures import ThreadPoolExecutor

    import httpx2

    with httpx2.Client(trust_env=False) as client, ThreadPoolExecutor(int(concurrency)) as threads:

        def ask(messages: list[dict[str, str]]) -> str:
            body = {"model": "teacher", "messages": messages, "max_tokens": MAX_TOKENS}
            reply = client.post(f"{url}/chat/completions", json=body)
            return reply.json()["choices"][0]["message"]["content"]

        _write_texts(threads.map(ask, _conversations()))


# Ours


def call_generate() -> None:
    import os

    import pipeline

    os.environ["XDG_CACHE_HOME"] = str(Path("cache").absolute())  # so that no answer is stored yet
    job = json.loads(Path("job.yaml").read_text())
    del job["input"], job["output"]
    pipeline.generate(list(_read()), **job)
    pipeline.unload()


def give_verdicts() -> None:
    """Rejects every tenth row of the output, and accepts the others."""
    rows = _read("out.jsonl")
    verdicts = (row | {"verdict": "accept" if row["number"] % 10 else "reject"} for row in rows)
    _write(verdicts, "job.reviews.jsonl")


def review(sort: str = "") -> None:
    """Asks for the page and its first rows, as a browser would. A sort is waited for."""
    import subprocess
    import sys
    import time
    from urllib.request import ProxyHandler, build_opener

    fetch = build_opener(ProxyHandler({})).open
    command = [sys.executable, "-m", "pipeline", "review", "job.yaml", "--no-browser"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert server.stdout
            address = server.stdout.readline().strip()
            fetch(address).read()
            while True:
                listing = json.load(fetch(f"{address}rows?sort={sort}"))
                if listing["rows"] and (listing["progress"] == 1 or not sort):
                    break
                time.sleep(0.1)
            fetch(f"{address}row?key={listing['rows'][0]['key']}").read()
        finally:
            server.terminate()
