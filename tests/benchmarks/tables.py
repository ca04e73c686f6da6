"""Measured rows as Markdown."""

import platform
import re
from importlib import metadata
from pathlib import Path

from environments import PACKAGES, version
from scoring import in_words
from verdicts import leads, sides, stores_four_bits, targets


def table(header, lines):
    """A short line gets empty cells."""
    first, *rest = ("| " + " | ".join([*line, *[""] * (len(header) - len(line))]) + " |" for line in [header, *lines])
    return "\n".join([first, "|---" * len(header) + "|", *rest])


def workload_table(name, rows, header, cells):
    def line(row):
        if row.failure:  # Without folders, which are this machine's.
            return [str(row.run), "failed: " + re.sub(r"\S*/|\|", "", row.failure)[:120]]
        return [str(row.run).strip(), in_words(row.scores), *cells(row)]

    return f"### {name}\n\n" + table(["Run", "Quality", *header], map(line, rows))


def against(original, row):
    return [f"{original.size / row.size:.2f}", f"{original.latency / row.latency:.2f}"]


def results_table(name, rows):
    def cells(row):
        return [*against(rows[0], row), f"{row.cost.seconds:.0f}", f"{row.cost.peak_gb:.1f}"] if row.cost else []

    return "\n" + workload_table(name, rows, ["Smaller", "Faster", "Seconds", "Peak GB"], cells)


def comparison_table(name, rows):
    def cells(row):
        absolute = [f"{row.size / 1e6:.3f}", f"{1000 * row.latency:.3f}"]
        if not row.cost:
            return ["32", *absolute]
        bits = "8" if row.run.is_int8 else "4" if stores_four_bits(row, rows[0]) else "4, stored as 8"
        return [bits, *absolute, *against(rows[0], row), f"{row.cost.cpu_seconds:.1f}"]

    return workload_table(name, rows, ["Bits", "MB", "ms", "Smaller", "Faster", "CPU s"], cells)


def targets_table(measured):
    lines = [
        [each.title, name, *([str(each.peer.run), f"{each.ratio:.2f}"] if each.peer else ["", ""]), *each[3:]]
        for name, rows in measured.items()
        for each in targets(name, rows)
    ]
    return table(
        ["qcompress", "Workload", "Peer", "Ratio", "Wanted", "Verdict"], sorted(lines, key=lambda line: line[0])
    )


def losses_table(measured):
    lines = []
    for name, rows in measured.items():
        _, ours, peers = sides(rows)
        lines += [[name, str(peer.run), "; ".join(ahead)] for peer in peers if (ahead := leads(peer, ours))]
    return table(["Workload", "Peer", "Where it is ahead of qcompress"], lines)


def machine():
    info = Path("/proc/cpuinfo")
    text = info.read_text() if info.exists() else ""
    name = found[1] if (found := re.search(r"model name\s*: (.*)", text)) else platform.machine()
    peers = ", ".join(f"{peer} {version(peer)}" for peer in PACKAGES)
    return (
        f"Processor: {name}, {'with' if 'vnni' in text else 'without'} VNNI. "
        f"The files run in onnxruntime {metadata.version('onnxruntime')}.\nPeers: {peers}."
    )


def comparison(measured):
    """The generated parts of docs/comparison.md, by the names of their markers."""
    return {
        "machine": machine(),
        "figures": "\n\n".join(comparison_table(name, rows) for name, rows in measured.items()),
        "losses": losses_table(measured),
        "targets": targets_table(measured),
    }


def rewrite(page, sections):
    text = page.read_text()
    for name, body in sections.items():
        start, end = f"<!-- {name} -->", f"<!-- /{name} -->"
        text = f"{text[: text.index(start)]}{start}\n\n{body}\n\n{text[text.index(end) :]}"
    page.write_text(text)
