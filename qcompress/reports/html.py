"""One page that needs no other file, no network and no script."""

from collections.abc import Sequence
from importlib.resources import files

import jinja2
import matplotlib

from qcompress.errors import printable
from qcompress.plan import Array
from qcompress.reports import charts
from qcompress.reports.rows import Grid, Listing, diff_parts
from qcompress.verify.layers import Study
from qcompress.verify.verdict import Diff


def html_report(result: Diff, study: Study, pictures: Sequence[Array | None]) -> str:
    environment = jinja2.Environment(
        autoescape=True, trim_blocks=True, lstrip_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters["printable"] = printable
    template = environment.from_string(files("qcompress.reports").joinpath("report.html").read_text("utf-8"))
    parts, stored = list(diff_parts(result)), [layer for layer, _ in study.stored]
    with matplotlib.rc_context(charts.STYLE):
        return template.render(
            result=result,
            rows=[part for part in parts if isinstance(part, tuple)],
            grids=[part for part in parts if isinstance(part, Grid)],
            listings=[part for part in parts if isinstance(part, Listing)],
            error_chart=result.layers and charts.error_chart(result.layers),
            size_chart=stored and charts.size_chart(stored),
            weights=[(layer, charts.weight_chart(layer, original)) for layer, original in study.stored],
            tables=[(layer, charts.table_chart(layer.table)) for layer in stored if layer.table is not None],
            changed=[
                (sample, None if picture is None else charts.picture_uri(picture))
                for sample, picture in zip(result.comparison.changed, pictures, strict=True)
            ],
        )
