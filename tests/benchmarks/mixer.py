"""Scores a switchable file at every width, and its searched assignments against random ones of the same size."""

import math
from pathlib import Path

import click
import numpy as np
from scoring import BATCH, inputs_of, predict, quality, read_tests, session

import qcompress

RANDOM_ASSIGNMENTS = 5


def outputs_at(model, tests, widths_of_batch):
    [arrays] = tests
    starts = range(0, len(arrays["labels"]), BATCH)
    feeds = (inputs_of(arrays, slice(start, start + BATCH)) | {"bits": widths_of_batch()} for start in starts)
    return [np.concatenate([model.run(None, feed)[0] for feed in feeds])]


def alike_at_random(preset, widths, sizes, random):
    """Takes random steps from random widths, until its weights average what the preset's do."""
    drawn = random.choice(widths, len(sizes))
    while abs(gap := (drawn - preset) @ sizes) > 0.01 * sizes.sum():
        layer = random.integers(len(sizes))
        drawn[layer] = widths[np.clip(widths.index(drawn[layer]) - np.sign(gap), 0, len(widths) - 1)]
    return drawn


@click.command(help=__doc__)
@click.argument("folder", type=Path)
@click.argument("file", type=Path)
@click.option("--presets", is_flag=True, help="Also compare the presets with random assignments.")
def main(folder, file, presets):
    tests, model, found, random = read_tests(folder), session(file), qcompress.inspect(file), np.random.default_rng(0)
    reference, widths, names = predict(folder / "model.onnx", tests), found.switchable.widths, found.switchable.layers
    sizes = np.array([math.prod(layer.shape) for name in names for layer in found.layers if layer.name == name])

    def at(chosen):
        return outputs_at(model, tests, lambda: np.broadcast_to(chosen, len(names)).copy())

    for width in reversed(widths):
        print(width, quality(tests, reference, at(width)), flush=True)
    drawn = outputs_at(model, tests, lambda: random.choice(widths, len(names)))
    print("Drawn for each batch", quality(tests, reference, drawn), flush=True)
    for average, preset in found.switchable.presets.items() if presets else ():
        others = (at(alike_at_random(preset, widths, sizes, random)) for _ in range(RANDOM_ASSIGNMENTS))
        top1 = [100 * np.mean(outputs[0].argmax(1) == tests[0]["labels"]) for outputs in others]
        print(f"Preset {average}", quality(tests, reference, at(preset)), end="; ")
        print(f"random ones: top-1 {np.mean(top1):.2f}, at best {max(top1):.2f}", flush=True)


if __name__ == "__main__":
    main()
