"""Turns a benchmark's rows into JSON, a Markdown table and plots.

write("transfers", rows, folder, [Plot("page_kib", "gb_per_s", series="route", kind="line")])
"""

import datetime
import importlib.metadata
import json
import os
import platform
import statistics
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import psutil

Row = Mapping[str, Any]

_PACKAGES = ("strata-vllm", "vllm", "torch", "triton", "transformers")


@dataclass(frozen=True)
class Plot:
    """Column `y` over column `x`, in one colour for each value of `series`.

    Rows that lack `x` or `y` are left out. Rows that fall on one point give their median.
    """

    x: str
    y: str
    series: str | None = None
    kind: Literal["bar", "line"] = "bar"
    title: str = ""
    where: Row | None = None  # Only rows with these values.
    log_x: bool = False
    log_y: bool = False


def write(
    name: str,
    rows: Sequence[Row],
    folder: Path,
    plots: Iterable[Plot] = (),
    notes: Sequence[str] = (),
    context: Row | None = None,
) -> None:
    """Writes `name`.json, `name`.md and a PNG a plot into `folder`, and prints the table.

    `context` describes where the rows were measured, if that was not here and now.
    """
    folder.mkdir(parents=True, exist_ok=True)
    context = context or machine()
    record = {"name": name, "machine": context, "notes": notes, "rows": rows}
    (folder / f"{name}.json").write_text(json.dumps(record, indent=1, default=str) + "\n")
    parts = [f"## {name}", table(rows), "\n".join(f"- {note}" for note in notes)]
    print("\n\n".join(filter(None, parts)), end="\n\n", flush=True)
    for number, plot in enumerate(plots, 1):
        image = folder / f"{name}-{number}-{plot.y}.png"
        if _draw(plot, rows, image):
            parts.append(f"![{plot.title or plot.y}]({image.name})")
    parts.append("; ".join(f"{key}: {value}" for key, value in context.items()))
    (folder / f"{name}.md").write_text("\n\n".join(filter(None, parts)) + "\n")


def table(rows: Sequence[Row]) -> str:
    """Markdown, with a column for every key that any row has a value for."""
    columns = [
        key
        for key in dict.fromkeys(key for row in rows for key in row)
        if any(row.get(key) is not None for row in rows)
    ]
    lines = [columns, *([_cell(row.get(key)) for key in columns] for row in rows)]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(
        f"| {' | '.join(map(str.ljust, line, widths, strict=True))} |" for line in lines
    )


def machine() -> dict[str, Any]:
    """The hardware and the versions that a figure has to name."""
    cpu_info = Path("/proc/cpuinfo").read_text().splitlines()
    models = (line.partition(":")[2].strip() for line in cpu_info if line.startswith("model name"))
    gpus = _output("nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader")
    return {
        "date": datetime.datetime.now(datetime.UTC).isoformat(timespec="minutes"),
        "arguments": " ".join(sys.argv[1:]),
        "commit": _output("git", "describe", "--always", "--dirty"),
        "cpu": next(models, platform.machine()),
        "cores": len(os.sched_getaffinity(0)),
        "load": round(os.getloadavg()[0], 1),
        "memory_gib": round(psutil.virtual_memory().total / 2**30),
        "gpu": gpus.replace("\n", " + ") or "none",
        "kernel": platform.release(),
        "python": platform.python_version(),
    } | {name: _version(name) for name in _PACKAGES}


def _cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return "" if value is None else str(value)


def _output(*command: str) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parent)
    except FileNotFoundError:
        return ""
    return "" if done.returncode else done.stdout.strip()


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _draw(plot: Plot, rows: Sequence[Row], image: Path) -> bool:
    series: dict[Any, dict[Any, list[float]]] = {}
    for row in rows:
        wanted = all(row.get(key) == value for key, value in (plot.where or {}).items())
        if wanted and row.get(plot.x) is not None and row.get(plot.y) is not None:
            points = series.setdefault(row.get(plot.series or ""), {})
            points.setdefault(row[plot.x], []).append(row[plot.y])
    if not series:
        return False
    try:
        from matplotlib.figure import Figure
    except ImportError:  # A bare GPU host must still get its tables.
        print(f"{image.name} needs matplotlib")
        return False

    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    ticks = list(dict.fromkeys(x for points in series.values() for x in points))
    width = 0.8 / len(series)
    for number, (label, points) in enumerate(series.items()):
        heights = [statistics.median(values) for values in points.values()]
        if plot.kind == "line":
            axes.plot(list(points), heights, marker="o", label=str(label))
        else:
            places = [ticks.index(x) - 0.4 + (number + 0.5) * width for x in points]
            bars = axes.bar(places, heights, width, label=str(label))
            axes.bar_label(bars, [_cell(float(height)) for height in heights], fontsize=7)
    if plot.kind == "bar":
        axes.set_xticks(range(len(ticks)), map(_cell, ticks))
    elif plot.log_x:
        axes.set_xscale("log", base=2)
    if plot.log_y:
        axes.set_yscale("log")
    elif axes.get_ylim()[0] > 0:
        axes.set_ylim(bottom=0)
    axes.set(title=plot.title, xlabel=plot.x, ylabel=plot.y)
    axes.spines[["top", "right"]].set_visible(False)
    if plot.series:
        figure.legend(loc="outside right upper", frameon=False)
    figure.savefig(image, dpi=130)
    return True
