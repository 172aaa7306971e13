"""What the chunking and compression reports share: HDF5 cases under readable names."""

import pandas as pd

from benchlib.results.summary import interval, ranked


def named(table: pd.DataFrame) -> pd.DataFrame:
    """Returns the timed cases in the order of the run, with `codec` and `chunking` as text."""
    rows = ranked(table).sort_index()
    options = rows.reindex(columns=["chunk", "compression", "encoding", "quality"])
    jpeg = options["encoding"] == "jpeg"
    codecs = options["compression"].astype(object).fillna("none").replace({False: "none"})
    qualities = options["quality"].fillna(90).map("JPEG {:.0f}".format)
    chunks = options["chunk"].map(lambda chunk: "contiguous" if pd.isna(chunk) else f"{chunk:.0f}")
    return rows.assign(codec=codecs.mask(jpeg, qualities), chunking=chunks.mask(jpeg, "flat"), lossy=jpeg)


def unit(rows: pd.DataFrame) -> str:
    """Returns what the samples of these cases are called."""
    return "rows" if rows["reads"].str.endswith("features").all() else "images"


def rate_columns(rows: pd.DataFrame, verb: str = "") -> dict[str, list[str]]:
    return {
        f"{verb} {unit(rows)}/s".strip(): [f"{rate:,.0f}" for rate in rows["images_per_s"]],
        "interval": [interval(row) for _, row in rows.iterrows()],
    }


def source_note(rows: pd.DataFrame) -> str:
    return " and ".join(rows["reads"].unique())
