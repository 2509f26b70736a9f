"""A job built in Python, with a pydantic class as its schema.

python examples/quickstart.py
"""

import json
from pathlib import Path

from pydantic import BaseModel, Field

import pipeline


class Country(BaseModel):
    capital: str = Field(max_length=40)
    language: str = Field(max_length=40)


def main() -> None:
    output = Path("out/countries.jsonl")
    job = pipeline.Job(
        model="HuggingFaceTB/SmolLM2-360M-Instruct",
        input={"grid": {"country": ["France", "Japan", "Italy", "Germany"]}},
        prompt="Give the capital and the main language of {{ country }}, as JSON.",
        schema=Country,
        sampling={"max_tokens": 60},
        output=output,
    )
    summary = pipeline.run(job)  # a second call finds the work done, and loads no model
    print(summary["rows"])
    for line in output.read_text("utf-8").splitlines():
        row = json.loads(line)
        print(row["country"], Country(**row["response"]))


if __name__ == "__main__":
    main()
