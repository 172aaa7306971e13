"""Reads cases and ratios back from the rows of a run's table."""

import numpy as np
import pandas as pd

from benchlib.results.ratios import Ratio, paired_ratio
from benchlib.results.records import CaseResult


def ratio_of(row: pd.Series, other: pd.Series) -> Ratio:
    """Returns the first row's rate over the other's, paired by round."""
    return paired_ratio(*(np.array(one["images_per_s_by_round"], float).tolist() for one in (row, other)))


def cases_of(table: pd.DataFrame) -> list[CaseResult]:
    """Returns the cases of a table from `read_results`, by its index, without their repeats."""
    return [CaseResult.from_json(case) for case in table.attrs["cases"]]
