"""`quantize`: load, prepare, plan, emit, verify."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Unpack, get_args

from qcompress.choices import ActBits, Format, Method, Rounding, check_choice, check_count
from qcompress.config import checked, read_config, settle_layers
from qcompress.data.opening import DataSource
from qcompress.data.options import DataArguments, DataOptions
from qcompress.data.signature import model_inputs
from qcompress.data.split import split_data
from qcompress.data.synthetic import synthetic_feeds
from qcompress.errors import UserError
from qcompress.files import PathLike, check_outputs, staged
from qcompress.model.archive import archive_bytes, make_archive
from qcompress.model.graph import Model, import_model
from qcompress.model.layers import Layer, check_finite, find_layers
from qcompress.model.load import normalized
from qcompress.model.sources import InputShapes, ModelSource, TorchOptions, open_model
from qcompress.passes.emit import emit
from qcompress.passes.prepare import prepare
from qcompress.progress import Progress, silent
from qcompress.settings import Config, Rule, Settings
from qcompress.verify.compare import NamedSession
from qcompress.verify.measure import check_standard, measure
from qcompress.verify.session import open_user_model
from qcompress.verify.summary import Outcome, Summary, summarize


def quantize(
    model: ModelSource,
    output: PathLike | None = None,
    *,
    method: Method | None = None,
    bits: int | None = None,
    act_bits: ActBits | None = None,
    rounding: Rounding | None = None,
    data: DataSource | None = None,
    eval_data: DataSource | None = None,
    samples: int | None = None,
    format: Format = "packed",
    config: PathLike | None = None,
    seed: int = 0,
    weights: PathLike | None = None,
    input_shape: InputShapes = (),
    trust_pickle: bool = False,
    progress: Progress = silent,
    **reading: Unpack[DataArguments],
) -> Summary:
    """Compress `model` into `output` and a `.qcz` archive beside it, and measure the result in onnxruntime.

    The keywords are the options of `qcompress quantize`. Bad input raises `UserError`, and then no file has changed.
    """
    check_choice("format", format, get_args(Format))
    check_count("samples", samples, 1)
    check_count("seed", seed, 0)
    options, rules = DataOptions.of(**reading), Config() if config is None else read_config(Path(config))
    defaults = _defaults(rules, {"method": method, "bits": bits, "act_bits": act_bits, "rounding": rounding})

    file = open_model(model, TorchOptions(weights, input_shape, trust_pickle))
    target = Path(output or file.path.with_name(f"{file.path.stem}.{defaults.method}{defaults.bits}.onnx"))
    archive_target = _archive_path(target)
    given = [
        Path(source) for source in (data, eval_data, config, options.tokenizer) if isinstance(source, str | os.PathLike)
    ]
    check_outputs([target, archive_target], [*file.sources, *given])
    original = NamedSession(file.name, open_user_model(file.loadable, file.name))
    prepared = import_model(normalized(file))
    prepare(prepared)
    layers = find_layers(prepared.graph)
    settings = _chosen_layers(prepared, layers, rules, defaults, file.name)
    if data is None and act_bits == 8 and any(layer.node.op == "Conv" for layer in settings):
        raise UserError("A Conv's 8-bit activations need ranges from real samples. Give --data, or drop --act-bits.")

    calibration = evaluation = None
    if data is not None or eval_data is not None:
        inputs = model_inputs(prepared.header)
        calibration, evaluation = split_data(data, eval_data, inputs, options, samples=samples, seed=seed)
    synthetic = [] if calibration else synthetic_feeds(prepared.header, original.run, seed)
    for dataset in filter(None, (calibration, evaluation)):
        original.run(next(dataset.feeds()))  # Data that the model refuses should fail now, and in its words.

    from qcompress.calibrate.planner import Job, make_plan  # torch loads only once the input has proved good.

    planned = make_plan(Job(prepared, settings, calibration, synthetic, not samples, rules.extra_bits, seed, progress))
    archive = make_archive(prepared, planned.plan)
    contents = {archive_target: archive_bytes(archive), target: emit(archive)}
    real = evaluation or calibration
    timed_feed = real.read(real.indices[:1]).feed if real else next(iter(synthetic), None)
    with staged(contents) as drafts:
        check_standard(drafts[target], file.loadable)
        measured = measure(original, drafts[target], evaluation, timed_feed, progress)
    sizes = {path: len(content) for path, content in contents.items()}
    return summarize(Outcome(file.size, target, archive_target, sizes, prepared, layers, planned, measured))


def _defaults(rules: Config, options: Mapping[str, Any]) -> Settings:
    """An option beats the top of the config."""
    given = {key: value for key, value in options.items() if value is not None}
    return checked(given, Rule, "Bad option").over(rules.over(Settings()))


def _archive_path(target: Path) -> Path:
    if not target.name or target.suffix.lower() == ".qcz":
        raise UserError(f"-o names the ONNX file, and the .qcz archive goes beside it. {target} cannot be that file.")
    return target.with_suffix(".qcz") if target.suffix.lower() == ".onnx" else target.with_name(f"{target.name}.qcz")


def _chosen_layers(
    model: Model, layers: list[Layer], rules: Config, defaults: Settings, name: str
) -> dict[Layer, Settings]:
    if not layers:
        quantized = any("Quantize" in node.op or "Integer" in node.op for node in model.graph.nodes)
        cause = "is quantized already. Start from the float model" if quantized else "has no layer with float weights"
        raise UserError(f"There is nothing to compress: {name} {cause}.")
    check_finite(layers, name)
    chosen = {layer: each for layer, each in settle_layers(rules, defaults, layers).items() if not each.skip}
    if not chosen:
        raise UserError("There is nothing to compress: the config skips every layer. Remove a `skip`.")
    return chosen
