"""`pipeline cache`: save a prompt's KV state."""

from __future__ import annotations

import json
import sys
import time
from pathlib import Path

import click

from pipeline.cli.terminal import near, say
from pipeline.feedback.errors import JobError
from pipeline.feedback.wording import count, size


@click.command()
@click.option("--model", "name", required=True, help="A hub id or a folder.")
@click.option("--prompt", required=True, help="The text to cache, or - to read it from stdin.")
@click.option(
    "--prompt-cache-file",
    required=True,
    type=click.Path(dir_okay=False, path_type=Path),
    help="Where to save it. The name gets .safetensors if it lacks it.",
)
@click.option("--adapter-path", type=click.Path(exists=True, file_okay=False, resolve_path=True))
@click.option("--trust-remote-code", is_flag=True, help="Let the model run code of its own.")
@click.option("--eos-token", help="The stop token, for mlx_lm.generate.")
@click.option("--ignore-chat-template", is_flag=True, help="Cache the text as a raw prompt.")
@click.option("--max-kv-size", type=click.IntRange(min=5), help="Keep only this many tokens.")
@click.option("--kv-bits", type=click.Choice([2, 3, 4, 5, 6, 8]), help="Quantize the KV.")
@click.option("--kv-group-size", type=click.Choice([32, 64, 128]), default=64, show_default=True)
@click.option("--quantized-kv-start", type=click.IntRange(min=0), default=0, show_default=True)
def cache(
    name: str,
    prompt: str,
    prompt_cache_file: Path,
    adapter_path: str | None,
    trust_remote_code: bool,
    eos_token: str | None,
    ignore_chat_template: bool,
    max_kv_size: int | None,
    kv_bits: int | None,
    kv_group_size: int,
    quantized_kv_start: int,
) -> None:
    """Save a prompt's KV state in mlx-lm's prompt-cache format.

    `mlx_lm.generate --prompt-cache-file` continues from the file, and so does a job that names it
    in run.prefix_cache. Under a chat template the text is the start of the user's message.
    """
    from pipeline.records import Model
    from pipeline.system import hub

    path = prompt_cache_file.expanduser()
    if path.suffix != ".safetensors":
        path = path.with_name(f"{path.name}.safetensors")
    if not path.parent.is_dir():
        raise JobError(f"There is no folder {path.parent} to write {path.name} in.")
    try:
        text = sys.stdin.buffer.read().decode("utf-8-sig") if prompt == "-" else prompt
    except UnicodeDecodeError as error:
        raise JobError(f"The prompt on stdin is not UTF-8, at byte {error.start}.") from error
    folder = Path(name).expanduser()
    model = Model(
        str(folder.resolve()) if folder.exists() else name,
        adapter_path=adapter_path,
        trust_remote_code=trust_remote_code,
        chat_template=False if ignore_chat_template else None,
        kv_bits=kv_bits,
        kv_group_size=kv_group_size,
        quantized_kv_start=quantized_kv_start,
        max_kv_size=max_kv_size,
    )
    model = hub.pin(model)

    from pipeline.engine import prompt_cache

    shown = 0.0

    def progress(done: int, total: int) -> None:
        nonlocal shown
        if done == total or time.monotonic() > shown + 1:
            shown = time.monotonic()
            say(f"Processed {done:,} of {count(total, 'token')}")

    options = {
        "trust_remote_code": trust_remote_code,
        **({"eos_token": eos_token} if eos_token else {}),
    }
    metadata = {"model": name, "tokenizer_config": json.dumps(options)}
    peak = prompt_cache.write(model, text, path, metadata, progress)
    say(f"Saved {near(path)} ({size(path.stat().st_size)}). Peak memory: {size(peak)}.")
    if kv_bits and quantized_kv_start:
        say("With --quantized-kv-start, the file serves mlx-lm but not run.prefix_cache.")
