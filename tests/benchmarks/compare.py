"""Runs qcompress beside other quantizers on the workloads in DATA, or on those named.

It prints the tables of docs/results.md, whose only peer is onnxruntime. With --all-peers it prints those of
docs/comparison.md, and given no names it rewrites that page and its chart.
"""

from pathlib import Path

import click
from processes import cost
from runs import COMPARISON, OURS, RESULTS, SLOW, TRAINED, USUAL
from tables import comparison, results_table, rewrite
from workload import Workload

ROOT = Path(__file__).resolve().parents[2]
PAGE = ROOT / "docs" / "comparison.md"


def timed(arguments):
    """Seconds, and peak memory in GB."""
    taken = cost(arguments)
    return taken.seconds, taken.peak_gb


def check_folders(data, names):
    for name in names:
        for needed in ("model.onnx", "calib.npz", "test" if (data / name / "test").is_dir() else "test.npz"):
            if not (data / name / needed).exists():
                raise click.UsageError(f"There is no {data / name / needed}. docs/comparison.md says how to build it.")


def print_results(data, names, work, redo, peers, trained):
    for name in names:
        runs = TRAINED.get(name, []) if trained else RESULTS.get(name, USUAL)
        rows = Workload(data / name, work, one_core=False).measure([r for r in runs if peers or r.tool == OURS], redo)
        click.echo(results_table(name, rows))


def compare_all(data, names, work, redo, slow):
    if unknown := [name for name in names if name not in COMPARISON]:
        raise click.UsageError(f"--all-peers has no settings for {unknown[0]}, only for {', '.join(COMPARISON)}.")
    measured = {}
    for name in names:
        runs = COMPARISON[name] + (SLOW.get(name, []) if slow else [])
        measured[name] = Workload(data / name, work, one_core=True).measure(runs, redo)
    return measured


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("names", nargs=-1)
@click.option("--peers/--no-peers", default=True, help="Whether onnxruntime's quantizers run too.")
@click.option("--trained", is_flag=True, help="The runs with fine-tuning or narrow activations instead.")
@click.option("--all-peers", is_flag=True, help="The comparison with onnxruntime, NNCF, AIMET and Brevitas instead.")
@click.option("--slow", is_flag=True, help="With --all-peers, add the long runs of AIMET, which take hours.")
@click.option(
    "--work",
    type=click.Path(file_okay=False, resolve_path=True, path_type=Path),
    default=ROOT / "build" / "benchmarks",
    help="Keeps the peers' environments and the finished rows.  [default: build/benchmarks]",
)
@click.option(
    "--redo",
    type=click.Choice([OURS, "all", "none"]),
    default=OURS,
    show_default=True,
    help="Which finished rows to quantize and score again. Latency is always measured again.",
)
def main(data, names, peers, trained, all_peers, slow, work, redo):
    if (all_peers and (trained or not peers)) or (slow and not all_peers):
        raise click.UsageError("--slow needs --all-peers, which goes with neither --trained nor --no-peers.")
    present = sorted(path.parent.name for path in data.glob("*/model.onnx"))
    chosen = names or (list(COMPARISON) if all_peers else present)
    check_folders(data, chosen)
    if not all_peers:
        print_results(data, chosen, work, redo, peers, trained)
        return
    measured = compare_all(data, chosen, work, redo, slow)
    sections = comparison(measured)
    click.echo("\n\n".join(sections.values()))
    if not names:
        from chart import draw  # matplotlib is slow to import.

        rewrite(PAGE, sections)
        draw(measured, PAGE.with_suffix(".png"))


if __name__ == "__main__":
    main()
