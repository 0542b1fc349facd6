"""The demo, the examples in the docs, and the public names."""

import operator
import re
import subprocess
import sys
from pathlib import Path

import pytest

import kgpu

ROOT = Path(__file__).parent.parent
PARTS = "plot", "sklearn", "theory"
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "```python" in page.read_text("utf-8")
]


def python(*arguments):
    return subprocess.run(
        [sys.executable, *arguments], cwd=ROOT, check=True, capture_output=True, text=True
    ).stdout


def test_demo(tmp_path):
    without_extras = "import runpy, sys; sys.modules.update(sklearn=None, pandas=None)"
    run = "runpy.run_module('kgpu.demo', run_name='__main__')"
    output = python("-c", f"{without_extras}; {run}", "--out", tmp_path / "demo.png")
    assert "device: " in output
    assert output.count("converged") == 3
    accuracies = dict(re.findall(r"^(GDA|sweep|tune) .* ([\d.]+)%", output, re.MULTILINE))
    assert accuracies.keys() == {"GDA", "sweep", "tune"}
    assert min(map(float, accuracies.values())) > 85
    assert (tmp_path / "demo.png").read_bytes().startswith(b"\x89PNG")


def test_import_loads_no_heavy_extras():
    loaded = python("-c", "import sys, kgpu; print(*sys.modules)").split()
    assert not {"matplotlib", "optax", "pandas", "sklearn", "tqdm"} & set(loaded)


def test_benchmark_checks_its_answers():
    assert "| small | sklearn |" in python("-m", "bench", "speed", "small", "--peers", "sklearn")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run(page):
    names = {}
    for block in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
        exec(block, names)
    assert "kgpu" in names


@pytest.mark.parametrize(
    "name", [*kgpu.__all__, *(f"{part}.{name}" for part in PARTS for name in getattr(kgpu, part).__all__)]
)
def test_public_names_are_documented(name):
    last = name.split(".")[-1]
    assert not operator.attrgetter(name)(kgpu).__doc__.startswith(f"{last}(")
    pages = {page.name: page.read_text("utf-8") for page in ROOT.glob("docs/*.md")}
    assert f"::: kgpu.{name}\n" in pages.pop("reference.md")
    assert any(last in text for text in pages.values())
