"""`quantize`: load, prepare, plan, emit, verify."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_args

from qcompress.choices import ActBits, Format, Method, Preprocess, Rounding, check_choice, check_count
from qcompress.config import checked, read_config, settle_layers
from qcompress.data.dataset import DataSource, open_dataset
from qcompress.data.signature import model_inputs
from qcompress.data.split import split_data
from qcompress.errors import UserError
from qcompress.files import PathLike, check_outputs, staged
from qcompress.model.archive import archive_bytes, make_archive
from qcompress.model.graph import Model, import_model
from qcompress.model.layers import Layer, check_finite, find_layers
from qcompress.model.load import normalized, read_model
from qcompress.passes.emit import emit
from qcompress.passes.prepare import prepare
from qcompress.progress import Progress, silent
from qcompress.settings import Config, Rule, Settings
from qcompress.verify.compare import NamedSession
from qcompress.verify.measure import measure
from qcompress.verify.session import open_user_model
from qcompress.verify.summary import Outcome, Summary, summarize


def quantize(
    model: PathLike,
    output: PathLike | None = None,
    *,
    method: Method | None = None,
    bits: int | None = None,
    act_bits: ActBits | None = None,
    rounding: Rounding | None = None,
    data: DataSource | None = None,
    eval_data: DataSource | None = None,
    preprocess: Preprocess | None = None,
    samples: int | None = None,
    batch_size: int | None = None,
    format: Format = "packed",
    config: PathLike | None = None,
    seed: int = 0,
    progress: Progress = silent,
) -> Summary:
    """Compress `model` into `output` and a `.qcz` archive beside it, and measure the result in onnxruntime.

    The keywords are the options of `qcompress quantize`. Bad input raises `UserError`, and then no file has changed.
    """
    check_choice("format", format, get_args(Format))
    check_count("samples", samples, 1)
    check_count("seed", seed, 0)
    rules = Config() if config is None else read_config(Path(config))
    defaults = _defaults(rules, {"method": method, "bits": bits, "act_bits": act_bits, "rounding": rounding})
    if data is None and act_bits == 8:
        raise UserError("8-bit activations need their ranges from real samples. Give --data, or leave out --act-bits.")

    file = read_model(Path(model))
    target = Path(output or file.path.with_name(f"{file.path.stem}.{defaults.method}{defaults.bits}.onnx"))
    archive_target = _archive_path(target)
    given = [Path(source) for source in (data, eval_data, config) if isinstance(source, str | os.PathLike)]
    check_outputs([target, archive_target], [file.path, *file.side_files, *given])
    original = NamedSession(str(file.path), open_user_model(file.path))
    prepared = import_model(normalized(file))
    inputs = model_inputs(prepared.header)
    datasets = (None if d is None else open_dataset(d, inputs, preprocess, batch_size) for d in (data, eval_data))
    calibration, evaluation = split_data(*datasets, samples=samples, seed=seed)
    for dataset in filter(None, (calibration, evaluation)):
        original.run(next(dataset.feeds()))  # Data that the model refuses should fail now, and in its words.
    prepare(prepared)
    layers = find_layers(prepared.graph)
    settings = _chosen_layers(prepared, layers, rules, defaults, file.path)

    from qcompress.calibrate.planner import Job, make_plan  # torch loads only once the input has proved good.

    planned = make_plan(Job(prepared, settings, rules.extra_bits, seed, progress), calibration, samples is None)
    archive = make_archive(prepared, planned.plan)
    contents = {archive_target: archive_bytes(archive), target: emit(archive)}
    with staged(contents) as drafts:
        measured = measure(original, drafts[target], inputs, evaluation, progress)
    sizes = {path: len(content) for path, content in contents.items()}
    return summarize(Outcome(file, target, archive_target, sizes, prepared, layers, planned, measured))


def _defaults(rules: Config, options: Mapping[str, Any]) -> Settings:
    """An option beats the top of the config."""
    given = {key: value for key, value in options.items() if value is not None}
    return checked(given, Rule, "Bad option").over(rules.over(Settings()))


def _archive_path(target: Path) -> Path:
    if not target.name or target.suffix.lower() == ".qcz":
        raise UserError(f"-o names the ONNX file, and the .qcz archive goes beside it. {target} cannot be that file.")
    return target.with_suffix(".qcz") if target.suffix.lower() == ".onnx" else target.with_name(f"{target.name}.qcz")


def _chosen_layers(
    model: Model, layers: list[Layer], rules: Config, defaults: Settings, path: Path
) -> dict[Layer, Settings]:
    if not layers:
        quantized = any("Quantize" in node.op or "Integer" in node.op for node in model.graph.nodes)
        cause = "is quantized already. Start from the float model" if quantized else "has no layer with float weights"
        raise UserError(f"There is nothing to compress: {path} {cause}.")
    check_finite(layers, str(path))
    chosen = {layer: each for layer, each in settle_layers(rules, defaults, layers).items() if not each.skip}
    if not chosen:
        raise UserError("There is nothing to compress: the config skips every layer. Remove a `skip`.")
    return chosen
