"""Rows in, rows out, with a pydantic class as the schema. It works the same in a notebook's cell.

python examples/quickstart.py
"""

from pydantic import BaseModel, Field

import pipeline

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


class Country(BaseModel):
    capital: str = Field(max_length=40)
    language: str = Field(max_length=40)


countries = pipeline.generate(
    [{"country": name} for name in ("France", "Japan", "Italy", "Germany")],
    model=MODEL,
    sampling={"max_tokens": 60},
    steps=[
        {
            "name": "facts",
            "prompt": "Give the capital and the main language of {{ country }}, as JSON.",
            "schema": Country,
        },
        {"name": "capital", "python": lambda row: row["facts"]["capital"].strip()},
    ],
)

# The model is still loaded. Run this file again, and neither call generates anything.
sights = pipeline.generate(
    countries,
    model=MODEL,
    name="sight",
    prompt="Name one thing to see in {{ capital }}, in one short sentence.",
    sampling={"max_tokens": 32},
)
for row in sights:
    print(row["country"], Country(**row["facts"]), row["sight"], sep=" | ")
