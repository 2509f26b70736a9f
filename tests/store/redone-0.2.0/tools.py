import os


def stamp(row):
    return os.environ["STAMP"]
