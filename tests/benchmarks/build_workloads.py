"""Builds the workloads of docs/comparison.md in DATA, from the clones in SOURCES and from Hugging Face."""

import csv
import random
import shutil
from pathlib import Path

import click
import numpy as np
import resnets
import torch
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.torch import load_file
from transformers import AutoModelForSequenceClassification, AutoTokenizer


def source(sources, path):
    if not (sources / path).exists():
        raise click.ClickException(f"There is no {sources / path}. docs/comparison.md says what to clone.")
    return sources / path


def drawn(items, count):
    return random.Random(0).sample(items := sorted(items), min(count, len(items)))


def pictures(paths, crop=lambda image: image):
    stacked = np.stack([crop(Image.open(path).convert("RGB")) for path in paths])
    return np.ascontiguousarray(stacked.transpose(0, 3, 1, 2)) / np.float32(255)


def centre(image):
    """The middle 224 pixels, with the short side at 235."""
    scale = 235 / min(image.size)
    image = image.resize((round(scale * image.width), round(scale * image.height)), Image.Resampling.BICUBIC)
    x, y = ((side - 224) // 2 for side in image.size)
    return image.crop((x, y, x + 224, y + 224))


def encoded(repository, sentences, **options):
    tokenizer = AutoTokenizer.from_pretrained(repository)
    return {**tokenizer(sentences, return_tensors="np", padding="longest", truncation=True, max_length=64, **options)}


def export(module, arrays, path, free_axes=("N",)):
    inputs = {name: torch.from_numpy(array[:2]) for name, array in arrays.items() if name != "labels"}
    axes = {name: dict(enumerate(free_axes)) for name in inputs} | {"logits": {0: "N"}}
    names = {"input_names": list(inputs), "output_names": ["logits"]}
    torch.onnx.export(
        module.eval(), (), path, kwargs=inputs, dynamic_axes=axes, opset_version=17, dynamo=False, **names
    )


def resnet20(sources, path):
    def split(name):
        folder = source(sources, f"CIFAR-10-dataset/{name}")
        classes = sorted(each for each in folder.iterdir() if each.is_dir())
        files = drawn(folder.glob("*/*.png"), 10_000)
        return {"images": pictures(files), "labels": np.array([classes.index(file.parent) for file in files])}

    saved = torch.load(source(sources, "LLT/CIFAR10/result/resnet20_32bit_best.pth"), "cpu", weights_only=True)
    module, train = resnets.resnet20(), split("train")
    module.load_state_dict({key.removeprefix("module."): each for key, each in saved.get("state_dict", saved).items()})
    export(module, train, path)
    return {"calib": {name: array[:512] for name, array in train.items()}, "train": train, "test": split("test")}


def resnet18(sources, path):
    calib = {"images": pictures(drawn(source(sources, "imagenet-sample-images").glob("*.JPEG"), 128), centre)}
    index = source(sources, "acuity-dataset/ILSVRC2012_VAL_SET/dataset.txt")
    files, labels = zip(*drawn(filter(None, csv.reader(index.read_text().splitlines())), 1000), strict=True)
    module = resnets.resnet18()
    module.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    export(module, calib, path)
    images = pictures([index.parent / file for file in files], centre)
    return {"calib": calib, "test": {"images": images, "labels": np.array([int(label) for label in labels])}}


def minilm(sources, path):
    repository = "Xenova/all-MiniLM-L6-v2"
    pairs = list(csv.reader(source(sources, "stsb-multi-mt/data/stsb-en-dev.csv").read_text("utf-8").splitlines()))
    tested = [first for first, _, _ in pairs[::5]]
    others = [second for _, second, _ in pairs[2::5] if second not in tested]
    shutil.copyfile(hf_hub_download(repository, "onnx/model.onnx"), path)
    return {"calib": encoded(repository, others[:256]), "test": encoded(repository, tested)}


def distilbert(sources, path):
    repository = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"

    def lines(name):
        _, *rest = source(sources, f"binary_cls/data/SST-2/{name}.tsv").read_text("utf-8").splitlines()
        return [[cell.strip() for cell in line.split("\t")] for line in rest]

    def split(rows):
        tokens = encoded(repository, [text for text, _ in rows], return_token_type_ids=False)
        return tokens | {"labels": np.array([int(label) for _, label in rows])}

    calib = split(drawn((row for row in lines("train") if row[0].endswith(" .")), 128))  # Most others are phrases.
    module = AutoModelForSequenceClassification.from_pretrained(repository, attn_implementation="eager")
    export(module, calib, path, ("N", "T"))
    return {"calib": calib, "test": split(lines("dev"))}


BUILDERS = {"resnet20": resnet20, "resnet18": resnet18, "minilm": minilm, "distilbert": distilbert}


@click.command(help=__doc__)
@click.argument("sources", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("data", type=click.Path(file_okay=False, path_type=Path))
@click.argument("names", nargs=-1, type=click.Choice(list(BUILDERS)))
def main(sources, data, names):
    for name in names or BUILDERS:
        (folder := data / name).mkdir(parents=True, exist_ok=True)
        for split, arrays in BUILDERS[name](sources, folder / "model.onnx").items():
            np.savez(folder / f"{split}.npz", **arrays)
        click.echo(folder)


if __name__ == "__main__":
    main()
