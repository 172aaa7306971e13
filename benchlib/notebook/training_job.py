"""The arguments behind the diagnose.ipynb of version 0.1.0."""

import warnings
from collections.abc import Mapping
from typing import Any

from benchlib.advice import ranking
from benchlib.advice.advice import Advice
from benchlib.advice.diagnosis import Diagnosis
from benchlib.advice.recommend import recommend
from benchlib.bench.training_steps import training_step
from benchlib.errors import check_int, check_positive
from benchlib.notebook import check, describe_source, display

_CHANCE = 0.7  # of the best rate, with a conversion or without


class TrainingJob:
    def __init__(self, arguments: Mapping[str, Any]) -> None:
        self.options = {"copy": False, **arguments}
        self._job: dict[str, Any] = {
            "epochs": check_int("epochs", self.options.pop("epochs"), 1),
            "budget_s": check_positive("budget_s", self.options.pop("budget_s")),
        }
        training_step(self.options["step"])
        check(self.options)
        self._source = describe_source(arguments)

    def __repr__(self) -> str:
        return self._source

    def recommend(self, diagnosis: Diagnosis) -> Advice | None:
        """With the step's time as it was measured, among the backends that the diagnosis leaves a chance."""
        table = diagnosis.table
        if table["convert_s"].isna().all():  # the user's own loader, and not this job's source
            return diagnosis.advice
        best = table.groupby(table["convert_s"] > 0)["fed_images_per_s"].transform("max")
        options = {
            k: v for k, v in self.options.items() if k not in ("step", "repeats", "seconds", "workers")
        }
        options["backend"] = list(table["backend"][table["fed_images_per_s"] >= _CHANCE * best].unique())
        with warnings.catch_warnings(action="ignore"):  # the advice prints them
            return recommend(
                step_s=options["batch_size"] / diagnosis.step_images_per_s, **options, **self._job
            )

    def show(self, found: Advice | None) -> None:
        if found is None:
            print("No remedies were tried. They are for a DataLoader that keeps the step waiting.")
            return
        display(ranking.readable(found.table))
        print(found)
