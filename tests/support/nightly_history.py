"""A directory of nightly detail CSVs that ends today, and faults to plant in it."""

import pandas as pd

from tests.support.history_factory import CONFIGS, add_control, make_night

NIGHT_COUNT = 16
FIRST_FAULTY_DAY = 10
GRID = CONFIGS[::2]


def make_dated_night(day, age_days=0, configs=GRID, tail_factor=1, **options):
    """Return the run of `day`, of which NIGHT_COUNT - 1 is `age_days` ago. `tail_factor` multiplies only the mean."""
    start_time = pd.Timestamp.now("UTC").floor("s") - pd.Timedelta(days=NIGHT_COUNT - 1 - day + age_days, hours=1)
    night = add_control(make_night(day, configs=configs, datetime=start_time, tags=f"commit=c{day}", **options))
    night = night[night.sequence_length <= 16]
    return night.assign(average_latency_ms=night.average_latency_ms * tail_factor)


def make_history(get_options, night_count=NIGHT_COUNT):
    """Return one frame for each night. `get_options(day)` gives the arguments of `make_dated_night`."""
    return [make_dated_night(day, **get_options(day)) for day in range(night_count)]


def from_day(first_day, **options):
    return lambda day: options if day >= first_day else {}


def slow_first_config(factor):
    return lambda config, _: factor if config == GRID[0] else 1


def save_nights(nights, directory):
    directory.mkdir(parents=True, exist_ok=True)
    pd.concat(nights).dropna(axis="columns", how="all").to_csv(directory / "nights.csv", index=False)
    return directory


def _get_small_run_options(day):
    if day == NIGHT_COUNT - 1:
        return {"configs": GRID[1:]}
    return {"slower": slow_first_config(1.3)} if day == NIGHT_COUNT - 2 else {}


FAULTS = {
    "overdue": (lambda _: {"age_days": 27}, 3, "the next run is overdue"),
    "wrong outputs": (from_day(1, status="mismatch"), 1, "was ok, is mismatch"),
    "step": (from_day(FIRST_FAULTY_DAY, slower=slow_first_config(1.15)), 1, "since run night-10"),
    "creep": (lambda day: {"slower": slow_first_config(1.015**day)}, 1, "slower across its shapes"),
    "vanished": (from_day(FIRST_FAULTY_DAY, configs=GRID[1:]), 3, "the new run lacks it"),
    "small run": (_get_small_run_options, 1, "since run night-14"),
    "tail": (from_day(FIRST_FAULTY_DAY, tail_factor=1.45), 1, "slower in the mean"),
}
"""The options of each night, the exit code of `compare` after the last, and a phrase of its output."""
