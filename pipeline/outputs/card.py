"""The README.md of a folder output: a dataset card that `datasets` also reads for the splits."""

from __future__ import annotations

import io
import re
from collections.abc import Mapping

from ruamel.yaml import YAML
from ruamel.yaml.nodes import ScalarNode
from ruamel.yaml.representer import SafeRepresenter

from pipeline.feedback.wording import public_name
from pipeline.outputs.contents import DatasetInfo
from pipeline.outputs.features import Features
from pipeline.outputs.writers import Shards
from pipeline.records.values import Value, plain

CARD = "README.md"

_HUB_SPLITS = {"train": "train", "valid": "validation", "test": "test"}


def card(
    name: str, output_format: str, shards: Shards, info: DatasetInfo, features: Features | None
) -> str:
    paths = {
        split: f"{split}{shards.suffix}" if len(files) == 1 else f"{split}/*{shards.suffix}"
        for split in _HUB_SPLITS
        if (files := shards.files.get(split))
    }
    data_files = [{"split": _HUB_SPLITS[split], "path": path} for split, path in paths.items()]
    header: dict[str, Value] = {
        "tags": ["synthetic", "mlx"],
        "configs": [{"config_name": "default", "data_files": data_files}],
    }
    if features and paths:
        header["dataset_info"] = {"features": features.declared()}
    job = _yaml(info.job)
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", job))])
    models = [
        f"| {_cell(public_name(model.name))} "
        f"| {'on a server' if model.url else model.revision or model.fingerprint} "
        f"| {_cell(public_name(model.adapter_path or 'none'))} |"
        for model in info.models
    ]
    counts = ", ".join(f"{count:,} {outcome}" for outcome, count in info.counts.items())
    lines = [
        f"---\n{_yaml(header)}---\n\n# {_cell(name)}\n",
        f"A model-generated dataset in `{output_format}` format, made with pipeline. "
        "The licences of the models and of the input may apply to it.\n",
        "| Split | Rows | Files |\n|---|---|---|",
        *(f"| {split} | {shards.rows[split]:,} | `{path}` |" for split, path in paths.items()),
        f"\nThe job's rows: {counts}.\n" if counts else "",
        "## Models\n\n| Model | Revision | Adapter |\n|---|---|---|",
        *dict.fromkeys(models),
        *_checks(info),
        f"\n## Job\n\n{fence}yaml\n{job}{fence}\n",
    ]
    return "\n".join(lines)


def _checks(info: DatasetInfo) -> list[str]:
    heading = "\n## Duplicates\n\n| Step | Compared with | Drops for | Dropped |\n|---|---|---|---|"
    rows = [
        f"| {_cell(each['step'])} | {_cell(each['against'] or 'earlier rows')} "
        f"| {_cell(each['method'])} | {dropped:,} |"
        for each, dropped in info.checks
    ]
    return [heading, *rows] if rows else []


def _cell(text: str) -> str:
    return re.sub(r"([\\|<>\[\]`*])", r"\\\1", " ".join(text.split()))


def _yaml(value: Mapping[str, object]) -> str:
    yaml = YAML(typ="safe", pure=True)
    yaml.default_flow_style = False
    yaml.width = 100
    yaml.representer.sort_base_mapping_type_on_output = False
    yaml.representer.add_representer(str, _represent_text)
    yaml.dump(plain(value), text := io.StringIO())
    return text.getvalue()


def _represent_text(representer: SafeRepresenter, text: str) -> ScalarNode:
    block = "\n" in text and text.replace("\n", "").isprintable()
    # `datasets` reads YAML 1.1, where a bare `no` is false and `1:30` a number.
    bare = text[:1].isalpha() and text.lower() not in ("yes", "no", "on", "off")
    style = "|" if block else None if bare else '"'
    return representer.represent_scalar("tag:yaml.org,2002:str", text, style)
