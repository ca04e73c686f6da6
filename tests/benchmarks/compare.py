"""Runs qcompress beside onnxruntime's quantizers, and prints the tables of docs/results.md."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import click
from scoring import inputs_of, predict, quality, read_tests, speedup

WQ, WQ_ALONE = "--method wq --bits 4", "--method wq --bits 4, no data"
STATIC_PEERS, TOKEN_PEERS = ["int8", "int8-reduced", "int4"], ["dynamic", "dynamic-reduced", "nbits"]
FIXED_THRESHOLDS = Path(__file__).with_name("fixed_thresholds.toml")
RUNS = {
    "resnet18": ["--bits 4", "--bits 3", WQ, WQ_ALONE, *STATIC_PEERS],
    "resnet20": ["--bits 4", "--bits 3", "--bits 2", WQ, WQ_ALONE, *STATIC_PEERS],
    "resnet20_bn": ["--bits 4", "--bits 3", "--bits 2", WQ],
    "minilm": ["--bits 4", "--format nbits", "--format nbits, no data", WQ, WQ_ALONE, *TOKEN_PEERS],
    "distilbert": ["--bits 4", *TOKEN_PEERS],
    "fastestdet": ["--bits 8", "--bits 4", "int8-reduced"],
}
TRAINED_RUNS = {
    "resnet20": [
        "--bits 4 --act-bits 4",
        *(f"--method llt --bits {bits} --act-bits {bits} --augment --epochs 20" for bits in (4, 3, 2)),
        f"--method llt --bits 2 --act-bits 2 --augment --epochs 20 --config {FIXED_THRESHOLDS}",
        "--method wq --bits 4 --act-bits 4 --augment --epochs 20",
    ],
    "resnet18": ["--method llt --bits 4 --act-bits 4 --epochs 1"],
    "imdn": ["--method llt --bits 4 --act-bits 4 --augment --epochs 20 --batch-size 8"],
    "pointnet": [
        f"--method llt --bits {bits} --act-bits {bits} --augment --epochs 15 --batch-size 16" for bits in (4, 2)
    ],
}
USUAL_RUNS = ["--bits 4", "int8-reduced"]


def command(run, folder, output):
    model, calibration = folder / "model.onnx", folder / "calib.npz"
    if not run.startswith("--"):
        return [sys.executable, Path(__file__).with_name("peer.py"), run, model, calibration, output]
    options, no_data, _ = run.partition(", no data")
    training = folder / "train.npz"
    data = [] if no_data else ["--data", training if "--act-bits" in run and training.exists() else calibration]
    return [sys.executable, "-m", "qcompress", "quantize", model, *options.split(), *data, "-o", output]


def timed(arguments):
    """Seconds, and peak memory in GB. A launcher stands between, as a child starts with its parent's peak."""
    launcher = (
        "import resource, subprocess, sys\n"
        "subprocess.run(sys.argv[1:], check=True, stdout=sys.stderr)\n"
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    start = time.perf_counter()
    done = subprocess.run([sys.executable, "-c", launcher, *arguments], capture_output=True, text=True)
    if done.returncode:
        raise click.ClickException(f"{' '.join(map(os.fspath, arguments))} failed:\n{done.stderr}")
    return time.perf_counter() - start, int(done.stdout) * 1024 / 1e9


def print_table(folder, runs, output, with_peers):
    model, tests = folder / "model.onnx", read_tests(folder)
    reference = predict(model, tests)
    click.echo(f"\n### {folder.name}\n\n| Run | Quality | Smaller | Faster | Seconds | Peak GB |\n" + "|---" * 6 + "|")
    click.echo(f"| float | {quality(tests, reference, reference)} | | | | |")
    for run in runs:
        if not (is_ours := run.startswith("--")) and not with_peers:
            continue
        seconds, memory = timed(command(run, folder, output))
        smaller = model.stat().st_size / output.stat().st_size
        faster = speedup(model, output, inputs_of(tests[0], slice(1)))
        score = quality(tests, reference, predict(output, tests))
        name = f"qcompress {run}" if is_ours else f"onnxruntime {run}"
        click.echo(f"| {name} | {score} | {smaller:.2f} | {faster:.2f} | {seconds:.0f} | {memory:.1f} |")


@click.command(help=__doc__)
@click.argument("data", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("names", nargs=-1)
@click.option("--peers/--no-peers", default=True, help="Whether onnxruntime's quantizers run too.")
@click.option("--trained", is_flag=True, help="The runs with fine-tuning or narrow activations instead.")
def main(data, names, peers, trained):
    with tempfile.TemporaryDirectory() as scratch:
        for name in names or sorted(path.parent.name for path in data.glob("*/model.onnx")):
            runs = TRAINED_RUNS.get(name, []) if trained else RUNS.get(name, USUAL_RUNS)
            print_table(data / name, runs, Path(scratch, "out.onnx"), peers)


if __name__ == "__main__":
    main()
