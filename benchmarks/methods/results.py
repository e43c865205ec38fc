"""The measured metrics, appended to a CSV file one row at a time so that an interruption loses none."""

import csv
from dataclasses import astuple
from pathlib import Path

from benchmarks.methods.experiments import Run


class Results:
    def __init__(self, path: Path) -> None:
        self._path = path
        if not path.exists():
            path.write_text("data,method,radius,seed,figure,value\n")
        _, *rows = csv.reader(path.read_text().splitlines())
        self.metrics = {(Run(*run, int(seed)), metric): float(value) for *run, seed, metric, value in rows}

    def add(self, run: Run, metric: str, value: float) -> None:
        self.metrics[run, metric] = round(value, 2)
        with self._path.open("a") as file:
            print(*astuple(run), metric, round(value, 2), sep=",", file=file)
        print(*astuple(run), metric, round(value, 2), flush=True)

    def get_seed_values(self, data: str, method: str, radius: str, metric: str) -> list[float]:
        keys = ((Run(data, method, radius, seed), metric) for seed in range(3))
        return [self.metrics[key] for key in keys if key in self.metrics]
