"""`quantize`: load, prepare, plan, train, emit, verify."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Unpack

from qcompress.calibrate.formats import within_format
from qcompress.choices import ActBits, Device, Format, Loss, Method, Precision, Rounding, check_count, check_format
from qcompress.config import checked, read_config, settle_layers
from qcompress.data.opening import DataSource
from qcompress.data.options import DataArguments, DataOptions
from qcompress.data.signature import model_inputs
from qcompress.data.split import Split, split_data
from qcompress.data.synthetic import synthetic_feeds
from qcompress.errors import UserError
from qcompress.files import PathLike, check_outputs, paths_among, staged
from qcompress.model.archive import archive_bytes, make_archive
from qcompress.model.graph import Model, import_model
from qcompress.model.layers import Layer, check_finite, find_layers
from qcompress.model.load import normalized
from qcompress.model.sources import InputShapes, ModelSource, TorchOptions, open_model
from qcompress.passes.emit import emit
from qcompress.passes.prepare import prepare
from qcompress.plan import Planned
from qcompress.progress import Progress, silent
from qcompress.settings import Config, Rule, Settings
from qcompress.train.course import Course, Lesson, UserLoss
from qcompress.verify.measure import check_standard, measure
from qcompress.verify.session import check_provider, open_user_model
from qcompress.verify.summary import Outcome, Summary, summarize


def quantize(
    model: ModelSource,
    output: PathLike | None = None,
    *,
    method: Method | None = None,
    bits: int | None = None,
    act_bits: ActBits | None = None,
    rounding: Rounding | None = None,
    prune: float | None = None,
    data: DataSource | None = None,
    eval_data: DataSource | None = None,
    samples: int | None = None,
    epochs: int | None = None,
    augment: bool = False,
    loss: Loss | UserLoss = "distill",
    device: Device = "cpu",
    resume: bool = False,
    format: Format | None = None,
    precision: Precision = "original",
    provider: Device = "cpu",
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
    format = format or ("float" if provider == "cuda" else "packed")
    check_format(format, precision)
    check_provider(provider)
    check_count("samples", samples, 1)
    check_count("seed", seed, 0)
    options, rules = DataOptions.of(**reading), Config() if config is None else read_config(Path(config))
    defaults = _defaults(
        rules, {"method": method, "bits": bits, "act_bits": act_bits, "rounding": rounding, "prune": prune}
    )

    file = open_model(model, TorchOptions(weights, input_shape, trust_pickle))
    target = Path(output or file.path.with_name(f"{file.path.stem}.{defaults.method}{defaults.bits}.onnx"))
    archive_target = _archive_path(target)
    course = Course(epochs, augment, loss, rules.train, device, seed, archive_target.with_suffix(".checkpoint"), resume)
    given = paths_among(data, eval_data, config, options.tokenizer, options.labels)
    check_outputs([target, archive_target, course.checkpoint], [*file.sources, *given])
    original = open_user_model(file.loadable, file.name, provider)
    prepared = import_model(normalized(file))
    normed = {node.outputs[0].name for node in prepared.graph.nodes if node.op == "BatchNormalization"}
    prepare(prepared)
    layers = find_layers(prepared.graph)
    settings = within_format(
        prepared.graph, _chosen_layers(prepared, layers, rules, defaults, file.name), format, precision
    )
    trains = course.is_wanted(any(chosen.method == "llt" for chosen in settings.values()), has_data=data is not None)
    if data is None:
        _check_needs_no_data(settings, act_bits)

    split = Split()
    if data is not None or eval_data is not None:
        split = split_data(
            data, eval_data, model_inputs(prepared.header), options, samples=samples, seed=seed, trains=trains
        )
    synthetic = [] if split.calibration else synthetic_feeds(prepared.header, original.run, seed)
    for dataset in filter(None, (split.calibration, split.evaluation)):
        original.run(next(dataset.feeds()))  # Data that the model refuses should fail now, and in its words.
    if split.training:
        course.check(next(iter(split.training)))

    from qcompress.calibrate.planner import Job, make_plan  # torch loads only once the input has proved good.

    planned = make_plan(Job(prepared, settings, split.calibration, synthetic, not samples, rules, seed, progress))
    if split.training and split.validation:
        from qcompress.train.loop import Trainer

        lesson = Lesson(prepared, settings, normed, original, split.training, split.validation, format)
        plan, trained = Trainer(lesson, course, planned.plan).train(progress)
        planned = Planned(plan, planned.float_reasons, planned.samples, trained)
    archive = make_archive(prepared, planned.plan)
    contents = {archive_target: archive_bytes(archive), target: emit(archive, format, precision)}
    real = split.evaluation or split.calibration
    timed_feed = real.read(real.indices[:1]).feed if real else next(iter(synthetic), None)
    with staged(contents) as drafts:
        check_standard(drafts[target], file.loadable)
        measured = measure(original, drafts[target], split.evaluation, timed_feed, provider, progress)
    if trains:
        course.checkpoint.unlink(missing_ok=True)
    sizes = {path: len(content) for path, content in contents.items()}
    return summarize(
        Outcome(file.size, target, archive_target, sizes, prepared, layers, planned, measured, format, provider)
    )


def _check_needs_no_data(settings: Mapping[Layer, Settings], act_bits: ActBits | None) -> None:
    if any(chosen.table_bits for chosen in settings.values()):
        raise UserError("Activations below 8 bits are fitted to real samples. Give --data, or drop --act-bits.")
    if act_bits == 8 and any(layer.node.op == "Conv" for layer in settings):
        raise UserError("A Conv's 8-bit activations need ranges from real samples. Give --data, or drop --act-bits.")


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
