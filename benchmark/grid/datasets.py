"""Loading and splitting of the datasets that a Sweep specifies."""

import math
from pathlib import Path

from benchmark.core.errors import UsageError
from benchmark.core.sweep import ALL, HELD_OUT, TIMING_SAMPLE, Sweep
from exporters.data.columns import NO_LABEL
from exporters.data.dataset import Dataset
from exporters.data.reader import read_dataset
from exporters.spec import DataError

CALIBRATION_ROWS = 32
TIMING_SAMPLE_ROWS = 32
"""Of the search rows, for the stages that compare only speed: every cell scores all of its rows."""
MAX_SEARCH_ROWS, SEARCH_FRACTION, CALIBRATION_FRACTION = 300, 0.4, 0.1
"""The search uses the smaller of MAX_SEARCH_ROWS and SEARCH_FRACTION of the rows.

300 rows are enough to show that 99% of a score is retained.
"""


def load_datasets(sweep: Sweep) -> tuple[Dataset | None, Dataset | None]:
    """Return the evaluation dataset and the calibration dataset of `sweep`. The two are disjoint."""
    options = sweep.dataset
    evaluation = calibration = None
    for path in filter(None, (options.data, options.calibration_data)):
        if sweep.run.cluster and Path(path).is_fifo():
            raise UsageError(f"{path} is a pipe, which the workers of --cluster cannot read: pass a file")
    try:
        if options.calibration_data:
            calibration = read_dataset(Path(options.calibration_data), CALIBRATION_ROWS, options.text_column, NO_LABEL)
        if options.data:
            evaluation = read_dataset(
                Path(options.data), options.data_rows, options.text_column, options.label_column or ""
            )
        if evaluation and calibration:
            evaluation = evaluation.exclude_items(calibration)
        if evaluation and options.data_part != ALL:
            needs_calibration = not calibration and "generate" not in sweep.get_non_default_values()
            calibration_split, search_split, held_out_split = _split_dataset(evaluation, needs_calibration)
            evaluation = held_out_split if options.data_part == HELD_OUT else search_split
            if options.data_part == TIMING_SAMPLE and len(evaluation.items) > TIMING_SAMPLE_ROWS:
                evaluation, _ = evaluation.split_items(TIMING_SAMPLE_ROWS)
            calibration = calibration or calibration_split
    except DataError as error:
        raise UsageError(str(error)) from error
    return evaluation, calibration


def _split_dataset(full_dataset: Dataset, needs_calibration: bool) -> tuple[Dataset | None, Dataset, Dataset]:
    """Return the calibration, search and held-out splits."""
    row_count = min(CALIBRATION_ROWS, int(len(full_dataset.items) * CALIBRATION_FRACTION)) if needs_calibration else 0
    calibration = full_dataset.sample_items(row_count) if row_count else None
    remainder = full_dataset.exclude_items(calibration) if calibration else full_dataset
    return calibration, *remainder.split_items(min(MAX_SEARCH_ROWS, math.ceil(len(remainder.items) * SEARCH_FRACTION)))
