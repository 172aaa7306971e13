"""The arguments behind diagnose.ipynb."""

from collections.abc import Mapping
from typing import Any

from benchlib.errors import check_int, check_positive
from benchlib.measurement.recommend import Advice
from benchlib.measurement.steps import step_of
from benchlib.notebook import check, describe_source, display
from benchlib.report import advice
from benchlib.report.diagnosis import Diagnosis


class Study:
    def __init__(self, arguments: Mapping[str, Any]) -> None:
        self.options = {"copy": False, **arguments}
        self._job = {
            "epochs": check_int("epochs", self.options.pop("epochs"), 1),
            "budget_s": check_positive("budget_s", self.options.pop("budget_s")),
        }
        step_of(self.options["step"])
        check({name: value for name, value in self.options.items() if name != "sample"})
        self._source = describe_source(arguments)

    def __repr__(self) -> str:
        return self._source

    def search(self, diagnosis: Diagnosis) -> dict[str, Any]:
        """The arguments of `recommend`, with the step's time as it was measured."""
        kept = {k: v for k, v in self.options.items() if k not in ("step", "repeats", "seconds", "workers")}
        return {**kept, **self._job, "step_s": self.options["batch_size"] / diagnosis.step_images_per_s}

    def show(self, found: Advice) -> None:
        display(advice.readable(found.table))
        print(found)
