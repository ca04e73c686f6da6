"""Runs each page's `sh` and `python` blocks in order, and the main job from a real install."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from graphs import CNN, ROOT, SAMPLES
from test_cli import invoke

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```(\w+) ?(\S*)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def commands(script):
    return [shlex.split(line, comments=True) for line in script.replace("\\\n", " ").splitlines()]


@pytest.mark.parametrize(
    "page", [page for page in PAGES if {"sh", "python"} & {b[0] for b in blocks(page)}], ids=lambda p: p.name
)
def test_examples_run(page, tmp_path, monkeypatch):
    shutil.copytree(SAMPLES, tmp_path / "sample_models")
    monkeypatch.chdir(tmp_path)
    for language, file_name, text in blocks(page):
        if file_name:
            Path(file_name).write_text(text)
        elif language == "python":
            exec(text, names := {})
            for test in (function for name, function in names.items() if name.startswith("test_")):
                test(tmp_path)
        elif language == "sh":
            for program, *arguments in commands(text):
                result = invoke(*arguments)
                assert (program, result.exit_code) == ("qcompress", 0), result.output


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_the_workflows_commands_run(tmp_path, monkeypatch):
    for name, source in {
        "model.onnx": CNN,
        "calib.npz": SAMPLES / "calib.npz",
        "test.npz": SAMPLES / "test.npz",
    }.items():
        shutil.copy(source, tmp_path / name)
    monkeypatch.chdir(tmp_path)
    lines = re.findall(r"qcompress ((?:quantize|diff) .*(?:\n +--.*)*)", (ROOT / "docs/ci.md").read_text())
    assert [invoke(*line.split()).exit_code for line in lines] == [0, 0]
    assert len(list(tmp_path.glob("report.*"))) == 3


def test_the_demo_runs(tmp_path, monkeypatch):
    shutil.copytree(SAMPLES, tmp_path / "sample_models")
    monkeypatch.chdir(tmp_path)
    Path("demo").mkdir()
    [line] = re.findall(r"^ *qcompress (?:.*\\\n)*.*", (ROOT / "run").read_text(), re.MULTILINE)
    assert "x smaller" in invoke(*commands(line)[0][1:]).stdout


def test_an_install_from_git_runs_the_main_job(tmp_path):
    """pip builds a wheel from the clone, and installs that."""
    source, target = tmp_path / "source", tmp_path / "installed"
    shutil.copytree(ROOT, source, symlinks=True, ignore=shutil.ignore_patterns(".*", "build", "demo", "*.egg-info"))
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for step in (["init"], ["add", "."], [*identity, "commit", "-m", "Copy"]):
        subprocess.run(["git", *step], cwd=source, check=True, capture_output=True)
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation"]
    subprocess.run([*pip, "--target", target, f"git+{source.as_uri()}"], check=True, capture_output=True)
    script = (
        f"import sys, qcompress; qcompress.quantize({str(CNN)!r}, 'o.onnx', method='wq')\n"
        "print(*(module.__file__ for name, module in sys.modules.items() if name.startswith('qcompress')), sep='\\n')"
    )
    environment = os.environ | {"PYTHONPATH": str(target)}
    loaded = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment, text=True)
    assert all(Path(file).is_relative_to(target) for file in loaded.splitlines())
    modules = {
        path.relative_to(source)
        for path in (source / "qcompress").rglob("*.*")
        if path.suffix in (".py", ".html") and "passes" not in path.parts
    }
    assert [module for module in modules if not (target / module).exists()] == []
    assert (tmp_path / "o.onnx").exists()
