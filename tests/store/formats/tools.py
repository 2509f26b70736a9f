from pathlib import Path


def halve(row):
    with Path(__file__).with_name("calls").open("a") as log:
        print(row["prompt"], file=log)
    return [row["answer"][:9], row["answer"][9:]]
