import base64
import html.parser
import json
import re
import shutil
import subprocess
import tomllib
from xml.etree import ElementTree

import markdown_it
import msgspec
import pytest
from graphs import CNN, ROOT, SAMPLES, Net, save
from test_cli import invoke
from test_docs import blocks
from test_layers import spoiled

import qcompress

NASTY = '<script>alert(1)</script> | **a** [b](c) `d` $\\oops{$ ]]> &amp; "e" @f\x1b[31m\n```'


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def failed(tmp_path_factory):
    folder, net = tmp_path_factory.mktemp("reports"), Net()
    output = net.Conv(net.input("x", "N", 3, 8, 8), net.normal(8, 3, 3, 3), name=NASTY)
    paths = (
        save(net.model(output), folder, "<b>&.onnx"),
        save(spoiled(net.model(output), NASTY, abs), folder, "*x*.onnx"),
    )
    reports = {kind: folder / kind for kind in ("markdown", "junit", "html")}
    result = qcompress.diff(*paths, data=net.data(3), min_sqnr=30, max_size=10_000, **reports)
    return result, {kind: path.read_text() for kind, path in reports.items()}


def test_names_stay_text_in_markdown(failed):
    page = Page(markdown_it.MarkdownIt("commonmark").enable("table").render(failed[1]["markdown"]))
    assert {tag for tag, _ in page.tags} == {
        "h3",
        "table",
        "thead",
        "tbody",
        "tr",
        "th",
        "td",
        "p",
        "strong",
        "pre",
        "code",
    }
    assert NASTY.partition("@")[0] in page.text
    assert "<b>&.onnx" in page.text
    assert "@f" not in page.text.partition("[layer")[0]
    assert list(tomllib.loads(failed[0].config)["layer"]) == [NASTY]


def test_junit_has_a_case_for_each_gate(failed):
    suite = ElementTree.fromstring(failed[1]["junit"]).find("testsuite")
    cases = {case.get("name"): case.find("failure") for case in suite.iter("testcase")}
    assert [name for name, failure in cases.items() if failure is not None] == ["min-sqnr", "min-channel-sqnr"]
    assert (suite.get("tests"), suite.get("failures")) == ("4", "2")
    assert cases["min-sqnr"].get("message").startswith("--min-sqnr 30: measured -")


def test_the_page_is_self_contained_and_names_stay_text(failed):
    page = Page(failed[1]["html"])
    assert not {"script", "link", "a", "iframe"} & {tag for tag, _ in page.tags}
    assert NASTY.partition("\x1b")[0] in page.text
    sources = [attributes["src"] for tag, attributes in page.tags if tag == "img"]
    assert [source.partition(";")[0] for source in sources].count("data:image/png") == 3
    charts = [ElementTree.fromstring(base64.b64decode(s.partition(",")[2])) for s in sources if "svg" in s[:20]]
    assert len(charts) == 3 == len(sources) - 3


def test_the_documented_schema_names_every_key(failed):
    def keys(value):
        if isinstance(value, msgspec.Struct):
            yield from value.__struct_fields__
            value = msgspec.structs.astuple(value)
        for part in value.values() if isinstance(value, dict) else value if isinstance(value, tuple) else ():
            yield from keys(part)

    for page, result in (
        ("diff", failed[0]),
        ("commands", qcompress.inspect(CNN)),
        ("commands", qcompress.bench(CNN, seconds=0.01)),
    ):
        assert set(keys(result)) - set(re.findall(r"`(\w+)`", (ROOT / f"docs/{page}.md").read_text())) == set()


def test_a_report_never_replaces_an_input(tmp_path):
    model, data = shutil.copy(CNN, tmp_path), shutil.copy(SAMPLES / "calib.npz", tmp_path)
    for reports in (["--html", model], ["--junit", data], ["--html", tmp_path / "r", "--markdown", tmp_path / "r"]):
        assert invoke("diff", CNN, model, "--data", data, *reports).exit_code == 2
    assert sorted(path.name for path in tmp_path.iterdir()) == ["calib.npz", CNN.name]


def test_bench_reports_each_file_against_the_first(compressed):
    result = invoke("bench", CNN, compressed.output, "--seconds", 0.01, "--batch-size", 3, "--threads", 1, "--json")
    found = json.loads(result.stdout)
    first, second = found["files"]
    assert found["input_shapes"] == {"images": [3, 1, 28, 28]}
    assert (first["faster"], second["faster"]) == pytest.approx((1, first["p50_ms"] / second["p50_ms"]))
    assert second["smaller"] == compressed.original_bytes / compressed.output_bytes
    assert 0 < second["p50_ms"] <= second["p90_ms"] <= second["p99_ms"]
    assert min(second["load_seconds"], second["peak_bytes"]) > 0


@pytest.mark.skipif(not shutil.which("actionlint"), reason="actionlint is not installed")
def test_the_workflow_passes_actionlint():
    [workflow] = [text for language, _, text in blocks(ROOT / "docs/ci.md") if language == "yaml"]
    done = subprocess.run(["actionlint", "-"], input=workflow, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "")
