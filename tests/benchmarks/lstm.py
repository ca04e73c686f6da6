"""Trains a small LSTM language model on TEXT's train*.txt, and prints its perplexity under `wq` at 1 to 4 bits."""

import tempfile
from pathlib import Path

import click
import numpy as np
import torch
from scoring import session

import qcompress

WIDTH, LENGTH, BATCH = 200, 35, 20


class Language(torch.nn.Module):
    def __init__(self, words):
        super().__init__()
        self.embed, self.drop = torch.nn.Embedding(words, WIDTH), torch.nn.Dropout(0.3)
        self.lstm, self.head = torch.nn.LSTM(WIDTH, WIDTH, 2, batch_first=True), torch.nn.Linear(WIDTH, words)

    def forward(self, input_ids):
        return self.head(self.drop(self.lstm(self.drop(self.embed(input_ids)))[0]))


def words_of(path):
    return path.read_text().replace("\n", " <eos> ").split()


def rows_of(words, vocabulary):
    ids = np.array([vocabulary.get(word, vocabulary["<unk>"]) for word in words])
    return ids[: len(ids) // LENGTH * LENGTH].reshape(-1, LENGTH)


def train(rows, words, epochs, path):
    torch.manual_seed(0)
    model = Language(words)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 6e-3, total_steps=epochs * -(-len(rows) // BATCH))
    for _ in range(epochs):
        for ids in torch.from_numpy(rows)[torch.randperm(len(rows))].split(BATCH):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten()).backward()
            optimizer.step()
            schedule.step()
    qcompress.export(model.eval(), path, input_shape=f"N,{LENGTH}:int64")


def perplexity(path, rows):
    model, total = session(path), 0.0
    for ids in np.array_split(rows, len(rows) // BATCH):
        scores = torch.from_numpy(model.run(None, {"input_ids": ids})[0][:, :-1]).flatten(0, 1)
        total += torch.nn.functional.cross_entropy(
            scores, torch.from_numpy(ids[:, 1:]).flatten(), reduction="sum"
        ).item()
    return np.exp(total / rows[:, 1:].size)


@click.command(help=__doc__)
@click.argument("text", type=click.Path(exists=True, file_okay=False, path_type=Path))
def main(text):
    words = words_of(next(text.glob("train*.txt")))
    vocabulary = {word: index for index, word in enumerate(sorted({*words, "<unk>"}))}
    rows, tests = rows_of(words, vocabulary), rows_of(words_of(text / "test.txt"), vocabulary)
    with tempfile.TemporaryDirectory() as scratch:
        model, small = Path(scratch, "model.onnx"), Path(scratch, "small.onnx")
        train(rows, len(vocabulary), 4, model)
        click.echo(
            f"Float: {perplexity(model, tests):.1f}\n\n| Bits | Calibrated | After one epoch | Smaller |\n"
            + "|---" * 4
            + "|"
        )
        for bits in (4, 3, 2, 1):
            figures = []
            for epochs in (0, 1):
                qcompress.quantize(model, small, method="wq", bits=bits, data={"input_ids": rows}, epochs=epochs)
                figures.append(f"{perplexity(small, tests):.1f}")
            click.echo(f"| {bits} | {' | '.join(figures)} | {model.stat().st_size / small.stat().st_size:.1f} |")


if __name__ == "__main__":
    main()
