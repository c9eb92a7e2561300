"""Two bar charts for each workload. Needs the `bench` extra."""

import math
from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

from proxy.commands.bench.compare import Row
from proxy.commands.bench.report import by_workload, format_seconds

_OVER_FLOOR = ("over_floor", "tokens waited for / floor")
_P95 = ("ttft_p95_seconds", "p95 time to first token")
_FIRST_TOKEN = ("ttft_p95_seconds", "time to first token")
# A workload's title, and for each chart a field of `Row` with its caption.
_CHARTS = {
    "workday": ("A working day", ("user_waited_over_new", "waited / new, user messages"), _P95),
    "swarm": ("Sub-agent swarm", _OVER_FLOOR, _P95),
    "crowd": ("More agents than slots", _OVER_FLOOR, _P95),
    "history": ("Long history", ("decode_calls", "decode calls"), _FIRST_TOKEN),
    "beside": ("Prefill beside a stream", ("worst_gap_seconds", "worst pause"), ("ttft_p95_seconds", "prefill time")),
    "restart": ("After a restart", ("prefilled", "tokens prefilled"), _FIRST_TOKEN),
}
_USHER_COLOR, _OTHER_COLOR = "#1f6feb", "#afb8c1"


def write_plot(path: Path, rows: Sequence[Row], setup: str) -> None:
    groups = by_workload(rows)
    heights = [len(group) for group in groups.values()]
    size = (9.5, 0.5 + 0.24 * sum(heights) + 0.5 * len(heights))
    figure = Figure(size, dpi=150, layout=ConstrainedLayoutEngine(h_pad=0.1, w_pad=0.1))
    figure.supxlabel(f"Shorter is better. {setup}", fontsize=9, color="#57606a")
    grid = figure.subplots(len(groups), 2, sharey="row", squeeze=False, height_ratios=heights)
    for (name, group), (left, right) in zip(groups.items(), grid, strict=True):
        title, (left_field, left_caption), (right_field, right_caption) = _CHARTS[name]
        _draw(left, group, left_field, f"{title}: {left_caption}")
        _draw(right, group, right_field, f"{title}: {right_caption}")
    figure.savefig(path)


def _draw(axes: Axes, rows: Sequence[Row], field: str, title: str) -> None:
    values = [getattr(row, field) for row in rows]
    widths = [0 if math.isnan(value) else value for value in values]
    colors = [_USHER_COLOR if row.arm == "usher" else _OTHER_COLOR for row in rows]
    bars = axes.barh([row.arm for row in rows], widths, height=0.7, color=colors)
    axes.bar_label(bars, [_label(row, field, values[0]) for row in rows], padding=4, fontsize=9)
    axes.set_title(title, loc="left", fontsize=10, fontweight="bold")
    axes.set(xlim=(0, 1.4 * max(widths) or 1), ylim=(len(rows) - 0.5, -0.5), xticks=[])
    axes.tick_params(length=0, labelsize=9)
    for spine in axes.spines.values():
        spine.set_visible(False)


def _label(row: Row, field: str, first_arms: float) -> str:
    value = getattr(row, field)
    if field.endswith("_seconds"):
        text = format_seconds(value) + (f" ({value / first_arms:.0%})" if first_arms > 0 and value > 0 else "")
    else:
        text = f"{value:,}" if isinstance(value, int) else f"{value:.2f}"
    return text + (f", {len(row.failures)} failed" if row.failures else "")
