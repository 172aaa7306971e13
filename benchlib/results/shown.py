"""The table of a run, as a notebook shows it."""

from typing import Any

import pandas as pd

from benchlib.base import display
from benchlib.results import summary


class Results(pd.DataFrame):
    """A DataFrame that shows as a short report. Whatever is made from it is a plain one."""

    _metadata = ["_as_made"]  # noqa: RUF012 - as pandas has it

    @classmethod
    def of(cls, table: pd.DataFrame) -> "Results":
        results = cls(table)
        results._as_made = table.shape
        return results

    def __reduce__(self) -> tuple[Any, ...]:
        return pd.DataFrame, (), self.copy(deep=False).__getstate__()  # so that it opens without benchlib

    def _repr_html_(self) -> str | None:
        if self.shape != getattr(self, "_as_made", None):  # it has been given columns, which should show
            return super()._repr_html_()
        timed = display.tables(summary.readable(self)) if (self["status"] == "ok").any() else ""
        return (
            display.paragraphs([f"{summary.headline(self)}."])
            + timed
            + display.paragraphs(summary.not_timed(self))
        )
