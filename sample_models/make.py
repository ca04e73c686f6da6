"""Train the sample CNN and write every data and model file in this folder.

apt-get install dataset-fashion-mnist
python sample_models/make.py
"""

import gzip
from pathlib import Path

import click
import numpy as np
import torch
from fashion_cnn import FashionCNN
from numpy.typing import NDArray
from safetensors.torch import save_file

HERE = Path(__file__).parent
EPOCHS = 8
BATCH = 128
CALIBRATION_IMAGES = 256
TEST_IMAGES = 1000

Split = tuple[NDArray[np.float32], NDArray[np.int64]]


def read_split(folder: Path, prefix: str) -> Split:
    def payload(kind: str, header: int) -> NDArray[np.uint8]:
        return np.frombuffer(gzip.decompress((folder / f"{prefix}-{kind}-ubyte.gz").read_bytes()), np.uint8)[header:]

    images = payload("images-idx3", 16).reshape(-1, 1, 28, 28).astype(np.float32) / np.float32(255)
    return images, payload("labels-idx1", 8).astype(np.int64)


def train(split: Split) -> FashionCNN:
    torch.manual_seed(0)
    images, labels = (torch.from_numpy(array) for array in split)
    model = FashionCNN()
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    steps = EPOCHS * -(-len(images) // BATCH)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=steps)
    for epoch in range(1, EPOCHS + 1):
        for rows in torch.randperm(len(images)).split(BATCH):
            mirrored = torch.rand(len(rows), 1, 1, 1) < 0.5
            batch = torch.where(mirrored, images[rows].flip(3), images[rows])
            loss = torch.nn.functional.cross_entropy(model(batch), labels[rows])
            optimizer.zero_grad()
            torch.autograd.backward(loss)
            optimizer.step()
            schedule.step()
        click.echo(f"epoch {epoch}: loss {loss.item():.3f}")
    return model.eval()


@click.command(help=__doc__)
@click.argument("dataset", type=click.Path(exists=True, path_type=Path), default="/usr/share/datasets/fashion-mnist")
def main(dataset: Path) -> None:
    training, test = read_split(dataset, "train"), read_split(dataset, "t10k")
    model = train(training)
    save_file(model.state_dict(), HERE / "fashion_cnn.safetensors")
    torch.onnx.export(
        model,
        (torch.from_numpy(training[0][:2]),),
        HERE / "fashion_cnn.onnx",
        input_names=["images"],
        output_names=["logits"],
        dynamic_axes={"images": {0: "N"}, "logits": {0: "N"}},
        opset_version=17,
        dynamo=False,
    )
    for name, (images, labels), count in (("calib", training, CALIBRATION_IMAGES), ("test", test, TEST_IMAGES)):
        np.savez_compressed(HERE / f"{name}.npz", images=images[:count], labels=labels[:count])


if __name__ == "__main__":
    main()
