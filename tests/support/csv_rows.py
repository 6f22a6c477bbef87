"""Reading and writing CSV files as lists of strings, independently of `benchmark.results.csvfile`."""

import csv
from pathlib import Path


def read_csv_rows(path):
    with Path(path).open(encoding="utf-8", newline="") as stream:
        return list(csv.reader(stream))


def write_csv_rows(path, rows, delimiter=","):
    with Path(path).open("w", encoding="utf-8", newline="") as stream:
        csv.writer(stream, delimiter=delimiter).writerows(rows)
