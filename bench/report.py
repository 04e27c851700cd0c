"""Figures as the Markdown tables of docs/performance.md."""

import re
from typing import NamedTuple

from cases import Table
from rig import Figure


class Result(NamedTuple):
    """One case's figures. Nomad has the same ones in the same order, or none."""

    drover: list[Figure]
    nomad: list[Figure]


def number(value: float) -> str:
    """Two significant digits, or every digit before the point."""
    return f"{value:,.0f}" if value >= 10 else f"{value:.2g}"


def cell(figure: Figure) -> str:
    return f"{number(figure.value)} {figure.unit}".strip().replace(" %", "%")


def case_rows(name: str, result: Result, compares: bool) -> list[list[str]]:
    rows = [[f"`{name}`", figure.label, cell(figure)] for figure in result.drover]
    if not compares:
        return rows
    if not result.nomad:
        return [[*row, "not run", "-"] for row in rows]
    return [
        [*row, cell(nomad), number(nomad.value / drover.value)]
        for row, drover, nomad in zip(rows, result.drover, result.nomad, strict=True)
    ]


def markdown(table: Table, results: dict[str, Result]) -> str:
    """The table, with those of its cases that are in `results`."""
    results = {case.name: results[case.name] for case in table.cases if case.name in results}
    if table.has_columns:
        header = ["Figure", *(f"`{name}`" for name in results)]
        columns = [result.drover for result in results.values()]
        rows = [[figures[0].label, *map(cell, figures)] for figures in zip(*columns, strict=True)]
    else:
        compares = any(result.nomad for result in results.values())
        header = ["Case", "Figure", "drover", *(["Nomad", "Ratio"] if compares else [])]
        rows = [row for name, result in results.items() for row in case_rows(name, result, compares)]
    lines = [f"| {' | '.join(row)} |\n" for row in [header, *rows]]
    return lines[0] + "|---" * len(header) + "|\n" + "".join(lines[1:])


def replace_table(page: str, heading: str, table: str) -> str:
    """Puts `table` at the end of the section under `heading`, in place of the table that is there."""
    start = page.index(f"\n## {heading}\n") + 1
    end = (page + "\n#").index("\n#", start) + 1
    prose = re.sub(r"^\|.*\n", "", page[start:end], flags=re.MULTILINE).rstrip()
    return f"{page[:start]}{prose}\n\n{table}\n{page[end:]}".rstrip() + "\n"
