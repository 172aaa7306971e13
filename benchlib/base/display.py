"""HTML for a notebook cell's value. It sets no colour, and so suits any theme. Users' text stays text."""

import html
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from benchlib.base.errors import printable

if TYPE_CHECKING:
    import pandas as pd

_WIDEST = 104  # characters, which fit JupyterLab in a window of 1,280 px
_PADDING, _LONGEST_CELL = 2, 22  # longer text is wrapped
_NAMING = ("case", "reads", "workers", "codec", "chunk", "order", "method", "run", "format")
_NO_MATH = 'class="tex2jax_ignore mathjax_ignore"'  # or a name with two dollars would be typeset


def _escaped(text: object) -> str:
    return html.escape(printable(text))


def paragraphs(sentences: Iterable[object]) -> str:
    return "".join(
        f'<p {_NO_MATH} style="margin: 0.4em 0; max-width: 60em">{_escaped(s)}</p>' for s in sentences
    )


def code(text: str) -> str:
    return (
        f'<pre {_NO_MATH} style="white-space: pre-wrap; margin: 0.6em 0"><code>{_escaped(text)}</code></pre>'
    )


def _table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    def cell(value: object) -> str:
        text = str(value)
        wraps = "white-space: nowrap" if len(text) <= _LONGEST_CELL else "overflow-wrap: anywhere"
        side = "right" if text[:1].isdigit() and "px" not in text else "left"
        return f'<td style="text-align: {side}; {wraps}">{_escaped(text)}</td>'

    head = "".join(
        f'<th style="text-align: left; vertical-align: bottom">{_escaped(name)}</th>' for name in header
    )
    body = "".join(f"<tr>{''.join(map(cell, row))}</tr>" for row in rows)
    style = "margin: 0.6em 0 1em; table-layout: auto"
    return f'<table {_NO_MATH} style="{style}"><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>'


def facts(named: dict[str, object]) -> str:
    return _table((), named.items())


def _column_groups(shown: "pd.DataFrame") -> Iterator[list[str]]:
    """Yields groups of as many columns as fit. Each later group starts with those that name a row."""
    widths = {
        name: _PADDING
        + max(*map(len, name.split()), *(min(len(str(v)), _LONGEST_CELL) for v in shown[name]), 0)
        for name in shown
    }
    naming, group = [name for name in shown if name in _NAMING], list[str]()
    for name in shown:
        if (
            name not in naming
            and set(group) - set(naming)
            and sum(map(widths.__getitem__, [*group, name])) > _WIDEST
        ):
            yield group
            group = list(naming)
        group += [name] * (name not in group)
    yield group


def tables(shown: "pd.DataFrame") -> str:
    """Returns a DataFrame as HTML. A table that is too wide becomes several."""
    return "".join(_table(group, shown[group].itertuples(index=False)) for group in _column_groups(shown))
