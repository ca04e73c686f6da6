"""`quantize`: load, prepare, plan, train, emit, verify."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, Unpack

import msgspec
import numpy as np

from qcompress.calibrate.formats import within_format
from qcompress.choices import ActBits, Device, Format, Loss, Method, Precision, Rounding, check_count, check_format
from qcompress.config import checked, read_config, settle_layers
from qcompress.data.dataset import Dataset
from qcompress.data.opening import DataSource
from qcompress.data.options import DataArguments, DataOptions
from qcompress.data.signature import model_inputs
from qcompress.data.split import Split, split_data
from qcompress.data.synthetic import synthetic_feeds
from qcompress.errors import UserError
from qcompress.files import PathLike, check_outputs, paths_among, staged, write_files
from qcompress.model.archive import archive_bytes
from qcompress.model.graph import Model, import_model
from qcompress.model.layers import Layer, check_finite, find_layers
from qcompress.model.load import normalized
from qcompress.model.sources import InputShapes, ModelSource, TorchOptions, open_model
from qcompress.passes.prepare import prepare
from qcompress.progress import Progress, silent
from qcompress.search.budget import Budget, Search
from qcompress.settings import Config, Rule, Settings
from qcompress.switchable import TERNARY, Widths, check_switchable, read_widths
from qcompress.train.course import Course, Lesson, UserLoss
from qcompress.verify.compare import Comparer
from qcompress.verify.measure import check_standard, measure
from qcompress.verify.session import NamedSession, check_provider, open_user_model
from qcompress.verify.summary import Outcome, Summary, summarize


def quantize(
    model: ModelSource,
    output: PathLike | None = None,
    *,
    method: Method | None = None,
    bits: Widths | None = None,
    act_bits: ActBits | None = None,
    rounding: Rounding | None = None,
    prune: float | None = None,
    avg_bits: float | None = None,
    max_size: int | str | None = None,
    max_drop: float | None = None,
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
    html: PathLike | None = None,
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
    if bits is not None:
        rules = msgspec.structs.replace(rules, widths=read_widths(bits))
    defaults = _defaults(rules, {"method": method, "act_bits": act_bits, "rounding": rounding, "prune": prune})
    budget = Budget.of(avg_bits, max_size, max_drop)
    if budget and bits is not None and defaults.method != "bitmixer":
        raise UserError("--bits and a budget both set the widths. Give one of them.")

    file = open_model(model, TorchOptions(weights, input_shape, trust_pickle))
    target = Path(
        output or file.path.with_name(f"{file.path.stem}.{defaults.method}{'' if budget else defaults.bits}.onnx")
    )
    archive_target = _archive_path(target)
    course = Course(epochs, augment, loss, rules.train, device, seed, archive_target.with_suffix(".checkpoint"), resume)
    given = paths_among(data, eval_data, config, options.tokenizer, options.labels)
    check_outputs([target, archive_target, course.checkpoint, *paths_among(html)], [*file.sources, *given])
    original = open_user_model(file.loadable, file.name, provider)
    prepared = import_model(normalized(file))
    normed = {node.outputs[0].name for node in prepared.graph.nodes if node.op == "BatchNormalization"}
    prepare(prepared)
    layers = find_layers(prepared.graph)
    settings = within_format(
        prepared.graph, _chosen_layers(prepared, layers, rules, defaults, file.name), format, precision
    )
    budget = _budget(budget, rules, settings, defaults.bits, resume)
    if any(chosen.widths for chosen in settings.values()):
        check_switchable(prepared.graph, format, precision)
    trains = course.is_wanted(
        any(chosen.method in ("llt", "bitmixer") for chosen in settings.values()), has_data=data is not None
    )
    if data is None:
        _check_needs_no_data(settings, act_bits, rules)

    split = Split()
    if data is not None or eval_data is not None:
        inputs, judges = model_inputs(prepared.header), max_drop is not None
        split = split_data(data, eval_data, inputs, options, samples=samples, seed=seed, trains=trains, judges=judges)
    synthetic = [] if split.calibration else synthetic_feeds(prepared.header, original.run, seed)
    for dataset in filter(None, (split.calibration, split.evaluation)):
        original.run(next(dataset.feeds()))  # Data that the model refuses should fail now, and in its words.
    if split.training:
        course.check(next(iter(split.training)))

    judging = _judging(split, budget, original)

    # torch loads only once the input has proved good.
    from qcompress.calibrate.planner import Job
    from qcompress.making import Judging, Maker

    job = Job(prepared, settings, split.calibration, synthetic, not samples, original, format, rules, seed, progress)
    lesson = None
    if split.training and split.validation:
        lesson = Lesson(prepared, settings, normed, original, split.training, split.validation, format)
    maker = Maker(job, lesson, course, precision, Judging(*judging, provider))
    found = Search(maker).run(budget) if budget else None
    made = maker.made(found.widths if found else None)
    contents = {archive_target: archive_bytes(made.archive), target: made.content}
    real = split.evaluation or split.calibration
    timed_feed = real.read(real.indices[:1]).feed if real else next(iter(synthetic), None)
    with staged(contents) as drafts:
        check_standard(drafts[target], file.loadable)
        measured = measure(original, drafts[target], judging[1], timed_feed, provider, progress)
        sizes = {path: len(content) for path, content in contents.items()}
        summary = summarize(
            Outcome(
                file.size, target, archive_target, sizes, prepared, layers, made.planned, measured, format, provider
            ),
            found,
        )
        if html is not None:
            from qcompress.reports.html import summary_report  # matplotlib takes a second to load.

            write_files({Path(html): summary_report(summary).encode()})
    if trains:
        course.checkpoint.unlink(missing_ok=True)
    return summary


def _judging(split: Split, budget: Budget | None, original: NamedSession) -> tuple[Dataset | None, Dataset | None]:
    """The samples that a search may see, and those that measure its result."""
    if budget is None or budget.max_drop is None:
        return split.evaluation, split.evaluation
    if split.evaluation is None or len(split.evaluation) < 2:
        raise UserError("--max-drop needs samples to measure the drop on. Give --eval-data, or more --data.")
    order = np.random.default_rng(0).permutation(len(split.evaluation))
    search, confirmation = (split.evaluation.subset(np.sort(half)) for half in np.array_split(order, 2))
    scores = Comparer(original, original, {}).run([search.subset(slice(search.batch_size))], silent).scores
    if not scores or scores[0].drop is None or not (scores[0].has_truth or scores[0].name == "agreement"):
        raise UserError("--max-drop needs class scores, or samples with labels. Add labels, or give --avg-bits.")
    return search, confirmation


def _budget(
    asked: Budget | None, rules: Config, settings: Mapping[Layer, Settings], bits: int, resume: bool
) -> Budget | None:
    """A depth profile spreads `bits` over the layers."""
    if any(chosen.widths for chosen in settings.values()):
        return asked
    if len(set(rules.widths)) > 1 or TERNARY in rules.widths:
        raise UserError("A list of widths, or 1.5, is for --method bitmixer. Add that, or give one whole --bits.")
    if asked and asked.avg_bits is None and resume:
        raise UserError("--max-size and --max-drop may train several models, so they cannot --resume. Leave it out.")
    return asked or (Budget(avg_bits=bits) if rules.profile else None)


def _check_needs_no_data(settings: Mapping[Layer, Settings], act_bits: ActBits | None, rules: Config) -> None:
    if any(chosen.narrows_input for chosen in settings.values()):
        remedy = "drop --act-bits" if act_bits else "--act-bits float"
        raise UserError(f"Activations below 8 bits are fitted to real samples. Give --data, or {remedy}.")
    if rules.sensitivity != "output":
        raise UserError(
            "The Hessian is measured on real samples. Give --data, or leave `sensitivity` out of the config."
        )
    if act_bits == 8 and any(layer.node.op == "Conv" for layer in settings):
        raise UserError("A Conv's 8-bit activations need ranges from real samples. Give --data, or drop --act-bits.")


def _defaults(rules: Config, options: Mapping[str, Any]) -> Settings:
    """An option beats the top of the config."""
    given = {key: value for key, value in options.items() if value is not None}
    defaults = checked(given, Rule, "Bad option").over(rules.over(Settings()))
    return msgspec.structs.replace(defaults, bits=int(max(rules.widths, default=defaults.bits)))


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
