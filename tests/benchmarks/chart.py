"""The chart of docs/comparison.md: for each workload, a line a run and a column a measure."""

import io

from matplotlib.figure import Figure
from PIL import Image
from runs import OURS
from scoring import FORMATS
from verdicts import sides

OUR_COLOUR, FOUR_BIT, EIGHT_BIT = "#d55e00", "#0072b2", "#999999"


def colour(row):
    return OUR_COLOUR if row.run.tool == OURS else EIGHT_BIT if row.run.is_int8 else FOUR_BIT


def bars(axes, rows, values, title, digits):
    drawn = axes.barh(range(len(rows)), values, 0.7, color=[colour(row) for row in rows])
    axes.bar_label(drawn, fmt=f"%.{digits}f", padding=3, bbox={"color": "white", "pad": 0})
    axes.set(title=title, xlim=(0, 1.25 * max(values)))


def quality_dots(axes, rows, original):
    """A file that loses over five times what the median one does sits at the edge, so that the rest stay apart."""
    metric, values = next(iter(original.scores)), [row.quality for row in rows]
    usual = sorted(abs(original.quality - value) for value in values)[len(values) // 2]
    low = min(value for value in [original.quality, *values] if original.quality - value <= 5 * usual)
    high = max(original.quality, *values)
    span = (high - low) or 1
    for line, row in enumerate(rows):
        place, marker = (row.quality, "o") if row.quality >= low else (low - 0.25 * span, "<")
        axes.plot(place, line, marker, color=colour(row))
        label = FORMATS[metric].format(row.quality)
        box = {"color": "white", "pad": 0}
        axes.annotate(label, (place, line), (7, 0), textcoords="offset points", va="center", bbox=box)
    axes.axvline(original.quality, color=EIGHT_BIT, linestyle=":", linewidth=1, zorder=0)
    axes.set(title=f"{metric} (float: {FORMATS[metric].format(original.quality)})")
    axes.set_xlim(low - 0.35 * span, high + 0.35 * span)


def draw(measured, path):
    heights = [len(rows) for rows in measured.values()]
    figure = Figure(figsize=(11, 0.27 * sum(heights) + 1.2), layout="constrained")
    grid = figure.subplots(len(measured), 3, sharey="row", height_ratios=heights, squeeze=False)
    for (name, every_row), (quality, size, speed) in zip(measured.items(), grid, strict=True):
        original, ours, peers = sides(every_row)
        rows = [ours, *peers]
        quality_dots(quality, rows, original)
        bars(size, rows, [original.size / row.size for row in rows], "times smaller than float", 1)
        bars(speed, rows, [original.latency / row.latency for row in rows], "times faster than float", 2)
        speed.axvline(1, color=EIGHT_BIT, linestyle=":", linewidth=1, zorder=0)
        quality.set_yticks(range(len(rows)), [str(row.run) for row in rows])
        quality.set_ylim(len(rows) - 0.4, -0.6)
        quality.annotate(name, (0, 1), (-7, 6), "axes fraction", "offset points", ha="right", weight="bold", size=12)
        for axes in (quality, size, speed):
            axes.set_xticks([])
            axes.tick_params(left=False)
            axes.title.set_size(10)
            axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel(
        "Further right is better. Orange: qcompress. Blue: 4-bit peers. Grey: 8-bit peers. Dotted: float. "
        "A triangle is off the scale.",
        size=10,
    )
    figure.savefig(drawing := io.BytesIO(), dpi=100)
    Image.open(drawing).convert("RGB").quantize(64, Image.Quantize.FASTOCTREE).save(path, optimize=True)
