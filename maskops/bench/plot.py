"""Time against batch size: a panel for each dtype and kind of mask."""

from __future__ import annotations

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter

from maskops.bench.contenders import AUTO
from maskops.bench.report import Report


def save_plot(report: Report, path: Path) -> None:
    """Plots the report's first suite."""
    rows = [row for row in report.rows if row.workload.suite == report.rows[0].workload.suite]
    dtypes = list(dict.fromkeys(row.workload.dtype for row in rows))
    cases = list(dict.fromkeys((row.workload.masked, row.workload.variant) for row in rows))
    cases.sort(key=lambda case: case[0] is not None)
    peers = list(dict.fromkeys(name for row in rows for name in row.peers))
    ours = [AUTO] if peers and AUTO in rows[0].ours else list(rows[0].ours)
    figure = Figure(figsize=(max(7, 3 * len(cases)), 2.6 * len(dtypes) + 1), layout="constrained")
    panels = figure.subplots(len(dtypes), len(cases), squeeze=False, sharex=True, sharey=True)
    for dtype, line_of_panels in zip(dtypes, panels, strict=True):
        for (masked, variant), panel in zip(cases, line_of_panels, strict=True):
            points = {
                row.workload.batch: row
                for row in rows
                if (row.workload.dtype, row.workload.masked, row.workload.variant)
                == (dtype, masked, variant)
            }
            for number, name in enumerate(ours + peers):
                times = {
                    batch: row.times[name] for batch, row in points.items() if name in row.times
                }
                label, width = (f"maskops {name}", 2.5) if name in ours else (name, 1.2)
                style = {"color": f"C{number}", "linewidth": width, "zorder": 2 + width}
                panel.loglog(list(times), list(times.values()), ".-", label=label, **style)
            floors = {batch: row.floor for batch, row in points.items() if row.floor}
            if floors:
                panel.loglog(list(floors), list(floors.values()), "k:", label="memory floor")
            title = "real masks" if masked is None else f"{masked:,} masked"
            panel.set_title(f"{dtype}, {title}\n{variant}".strip(), fontsize=10)
            panel.set_xticks(list(points), [str(batch) for batch in points])
            panel.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
            panel.minorticks_off()
            panel.grid(alpha=0.25)
    figure.supylabel("µs (lower is better)")
    for panel in panels[-1]:
        panel.set_xlabel("batch")
    figure.suptitle(report.hardware)
    figure.legend(
        *panels[0][0].get_legend_handles_labels(),
        loc="outside lower center",
        ncols=4,
        frameon=False,
    )
    figure.savefig(path, dpi=110)
