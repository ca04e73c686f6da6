"""`diff`: compare two ONNX files on data, gate the result, and write its reports."""

import os
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Unpack

from qcompress.choices import Device
from qcompress.data.dataset import Dataset, Feed
from qcompress.data.opening import DataSource, open_stream
from qcompress.data.options import DataArguments, DataOptions
from qcompress.data.signature import model_inputs
from qcompress.errors import UserError, listed
from qcompress.files import PathLike, check_outputs, write_files
from qcompress.metrics.choose import OwnMetric, requested_metrics
from qcompress.metrics.detection import Decoder
from qcompress.model.load import read_model
from qcompress.progress import Progress, silent
from qcompress.reports.junit import junit_report
from qcompress.reports.markdown import markdown_report
from qcompress.verify.compare import Comparer
from qcompress.verify.gates import judge, read_limits
from qcompress.verify.layers import study_layers
from qcompress.verify.session import NamedSession, check_provider, cpu_nodes, open_user_model
from qcompress.verify.timing import best_latencies
from qcompress.verify.verdict import Diff

LAYER_SAMPLES = 8
_TIMED_SECONDS = 0.3


def diff(
    reference: PathLike,
    candidate: PathLike,
    *,
    data: DataSource,
    metric: str | OwnMetric | Sequence[str | OwnMetric] = (),
    decode: str | Decoder | None = None,
    gates: PathLike | None = None,
    max_drop: float | None = None,
    min_agreement: float | None = None,
    min_sqnr: float | None = None,
    min_channel_sqnr: float | None = None,
    min_cosine: float | None = None,
    max_size: int | str | None = None,
    max_slowdown: float | None = None,
    layers: bool = False,
    provider: Device = "cpu",
    reference_provider: Device | None = None,
    markdown: PathLike | None = None,
    junit: PathLike | None = None,
    html: PathLike | None = None,
    progress: Progress = silent,
    **reading: Unpack[DataArguments],
) -> Diff:
    """Run both files over `data`. A missed gate, a NaN or a changed shape makes the result false."""
    given = {"max_drop": max_drop, "min_agreement": min_agreement, "min_sqnr": min_sqnr, "min_cosine": min_cosine}
    given |= {"min_channel_sqnr": min_channel_sqnr, "max_slowdown": max_slowdown}
    limits, options = (
        read_limits(None if gates is None else Path(gates), {**given, "max_size": max_size}),
        DataOptions.of(**reading),
    )
    wishes = metric or limits.metric
    metrics = requested_metrics(
        [wishes] if isinstance(wishes, str) or callable(wishes) else wishes, decode or limits.decode
    )
    files = [read_model(Path(path)) for path in (reference, candidate)]
    # One file against itself is worth running only on two providers.
    providers = reference_provider or ("cpu" if files[0].path.samefile(files[1].path) else provider), provider
    for each in providers:
        check_provider(each)
    reports = [Path(path) for path in (markdown, junit, html) if path is not None]
    code = [
        name.rpartition(":")[0] for name in (*metrics, decode or limits.decode) if isinstance(name, str) and ":" in name
    ]
    inputs = [
        Path(path)
        for path in (data, gates, options.labels, options.tokenizer, *code)
        if isinstance(path, str | os.PathLike)
    ]
    check_outputs(reports, [*files[0].sources, *files[1].sources, *inputs])
    before, after = (
        open_user_model(file.loadable, file.name, each) for file, each in zip(files, providers, strict=True)
    )
    _check_alike(before, after)
    parts = open_stream(data, model_inputs(files[0].proto), options)
    first, comparer = next(parts), Comparer(before, after, metrics)
    comparison = comparer.run(chain([first], parts), progress)

    times = (
        None
        if limits.max_slowdown is None
        else best_latencies([before, after], first.read(first.indices[:1]).feed, _TIMED_SECONDS)
    )
    verdicts = (
        ()
        if comparison.is_broken
        else tuple(judge(comparison, limits, bool(metrics), files[1].size, times[1] / times[0] if times else None))
    )
    study = study_layers(files[0], files[1], _first_feeds(first), progress) if layers or html is not None else None
    result = Diff(
        reference=before.name,
        candidate=after.name,
        reference_bytes=files[0].size,
        candidate_bytes=files[1].size,
        reference_provider=providers[0],
        provider=provider,
        cpu_nodes=cpu_nodes(after.session, provider),
        reference_ms=times[0] if times else None,
        candidate_ms=times[1] if times else None,
        metric_chosen=not metrics,
        comparison=comparison,
        gates=verdicts,
        layers=study.ranked if study else (),
        config=study.config if study else "",
        passed=not comparison.is_broken and all(gate.passed for gate in verdicts),
    )
    contents = {
        Path(path): render(result)
        for path, render in ((markdown, markdown_report), (junit, junit_report))
        if path is not None
    }
    if study and html is not None:
        from qcompress.reports.html import html_report  # matplotlib takes a second to load.

        contents[Path(html)] = html_report(result, study, comparer.pictures())
    write_files({path: text.encode() for path, text in contents.items()})
    return result


def _check_alike(reference: NamedSession, candidate: NamedSession) -> None:
    if missing := [name for name in reference.output_names if name not in candidate.output_names]:
        raise UserError(
            f"{candidate.name} lacks the output {listed(missing)} (it has {listed(candidate.output_names)}). "
            "Compare two versions of one model."
        )


def _first_feeds(data: Dataset) -> list[Feed]:
    return list(data.subset(slice(max(LAYER_SAMPLES, data.batch_size * data.fixed_batch))).feeds())
