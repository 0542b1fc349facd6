"""The benchmarks' machinery, on fake cases. Workers import this module, so it imports no JAX."""

import json
import math
import os
import signal
import subprocess
import sys
import threading
import time
from functools import partial

import numpy as np
import pytest

from bench import speed
from bench.device.report import Report
from bench.device.runner import Case, Part, Runner
from bench.libraries import find_peers
from bench.timing import killed_after
from bench.worker import ROOT, Worker, WorkerError

# Seconds that nothing here needs, however busy the machine is.
AMPLE = 120


def wait_for(condition):
    end = time.monotonic() + AMPLE
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.01)


def saved(path):
    return {row["case"]: row for row in json.loads(path.read_text())}


def quick(**figures):
    yield {"first": 1.0, "process": os.getpid()} | figures


def hang():
    threading.Event().wait()


def crash():
    os.kill(os.getpid(), signal.SIGKILL)


def fail():
    raise RuntimeError("no kernel image")


def quick_then(function, **figures):
    yield from quick(**figures)
    function()


def run(path, parts, end=math.inf, case_limit=AMPLE, device="fake", report=None):
    report = report or Report(path, device)
    Runner(report, end, case_limit).run(parts)
    report.summarise()
    return report


@pytest.fixture
def path(tmp_path):
    return tmp_path / "out" / "figures.json"


def awaits_its_own_figure(path):
    yield {"first": 1.0}
    wait_for(lambda: "a" in saved(path))
    yield {"warm": saved(path)["a"]["first"] / 2}


def test_each_figure_is_saved_and_printed_as_it_comes(path, capsys):
    assert run(path, {"part": Part([Case("a", partial(awaits_its_own_figure, path))])}).is_right
    assert saved(path)["a"].items() >= {"first": 1.0, "warm": 0.5, "status": "done"}.items()
    assert "part, a: first 1\npart, a: warm 0.5\n" in capsys.readouterr().out


@pytest.mark.parametrize(("fault", "reason"), [(crash, "Killed"), (fail, "RuntimeError: no kernel image")])
def test_a_failure_loses_only_the_rest_of_its_case(path, fault, reason):
    cases = [Case("before", quick), Case("bad", partial(quick_then, fault)), Case("after", quick)]
    assert not run(path, {"part": Part(cases)}).is_right
    before, bad, after = saved(path).values()
    assert [row["status"] for row in (before, bad, after)] == ["done", "failed", "done"]
    assert bad["first"] == 1
    assert reason in bad["reason"]
    assert before["process"] == bad["process"] != after["process"]


class Clock:
    """A clock that stands still, but for jumps when a case reports "jump" seconds."""

    def __init__(self, path, monkeypatch):
        self.report = Report(path, "fake")
        monkeypatch.setattr("bench.device.runner.time", self)

    def monotonic(self):
        return sum(row.get("jump", 0) for row in [*self.report.rows.values()])


@pytest.fixture
def clock(path, monkeypatch):
    return Clock(path, monkeypatch)


def hanging(name, seconds):
    return Case(name, partial(quick_then, hang, jump=seconds))


def is_gone(process):
    try:
        os.kill(process, 0)
    except ProcessLookupError:
        return True
    return False


def test_a_hang_loses_only_the_rest_of_its_case(path, clock):
    parts = {"part": Part([hanging("bad", 11), Case("after", quick)])}
    assert not run(path, parts, case_limit=10, report=clock.report).is_right
    bad, after = saved(path).values()
    assert (bad["status"], bad["first"], after["status"]) == ("timed out", 1, "done")
    assert is_gone(bad["process"])


def test_hangs_leave_some_of_a_parts_time_to_its_last_case(path, clock):
    cases = [hanging("a", 51), hanging("b", 20), hanging("c", 20)]
    run(path, {"part": Part(cases, seconds=90)}, report=clock.report)
    assert [row["reason"] for row in saved(path).values()] == ["over 50 s", "over 19 s", "over 19 s"]


def test_the_time_limit_says_what_it_cost_and_keeps_earlier_figures(path, clock, capsys):
    run(path, {"two": Part([Case("c", quick)])})
    parts = {"one": Part([hanging("a", 11), Case("b", quick)]), "two": Part([Case("c", quick)])}
    clock.report = Report(path, "fake")
    assert run(path, parts, end=10, report=clock.report).is_right
    statuses = {name: row["status"] for name, row in saved(path).items()}
    assert statuses == {"a": "unfinished", "b": "skipped", "c": "done"}
    output = capsys.readouterr().out
    assert "Skipped for time: one (b), two (c)" in output
    assert "Cut short by the time limit: one (a)" in output


def test_a_run_replaces_only_its_own_cases_on_its_own_device(path):
    for device, part, first in [
        ("card", "one", 1),
        ("card", "two", 2),
        ("cpu", "one", 3),
        ("card", "one", 4),
    ]:
        Report(path, device).add(part, "a", first=first)
    assert [row["first"] for row in json.loads(path.read_text())] == [4, 2, 3]


def test_a_kill_while_saving_leaves_the_file_whole(path, monkeypatch):
    def write_half(self, text, _):
        self.write_bytes(text[: len(text) // 2].encode())
        raise KeyboardInterrupt

    report = Report(path, "fake")
    report.add("part", "a", first=1)
    monkeypatch.setattr(type(path), "write_text", write_half)
    with pytest.raises(KeyboardInterrupt):
        report.add("part", "a", warm=2)
    assert saved(path)["a"]["first"] == 1


def test_another_file_is_not_overwritten(tmp_path):
    (path := tmp_path / "notes.json").write_text('{"mine": 1}')
    with pytest.raises(ValueError, match="something other"):
        Report(path, "fake")


def reference_after_the_timing(path):
    wait_for(lambda: "right" in saved(path))
    assert os.environ["JAX_PLATFORMS"] == "cpu"
    return [2.0]


def test_references_are_computed_beside_the_cases(path):
    def case(name, value, reference, **figures):
        return Case(name, partial(quick, values=[value], **figures), reference, tolerance=0.1)

    two = partial(np.array, [2.0])
    cases = [
        case("right", 2.1, partial(reference_after_the_timing, path)),
        case("lost", 2.0, crash),
        case("wrong", 3.0, two),
        case("nan", math.nan, two),
        case("wrong gap", 2.0, two, right=False),
    ]
    assert not run(path, {"part": Part(cases)}).is_right
    rows = saved(path)
    assert [row.get("right") for row in rows.values()] == [True, None, False, False, False]
    assert (rows["wrong"]["error"], rows["nan"]["error"]) == (0.5, "nan")
    assert "its reference failed" in rows["lost"]["unchecked"]


def test_a_timing_is_kept_though_its_reference_never_arrives(path, clock, capsys):
    parts = {"part": Part([Case("a", partial(quick, values=[1.0]), hang), hanging("b", 11)])}
    assert run(path, parts, end=10, report=clock.report).is_right
    assert saved(path)["a"].items() >= {"first": 1, "unchecked": "its reference ran out of time"}.items()
    assert "Not compared with a reference: part (a)" in capsys.readouterr().out


def python(*arguments, **options):
    return subprocess.run(
        [sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True, timeout=AMPLE, **options
    )


def test_a_worker_ends_with_its_parent():
    """The worker shares the parent's output, so reading that to its end waits for both."""
    program = "from tests.test_bench import *; [crash() for _ in Worker().stream(quick_then, hang)]"
    assert python("-c", program).returncode == -signal.SIGKILL


# Every import is eager, as in an interpreter that ignores `__lazy_modules__`.
EAGER = "import sys; getattr(sys, 'set_lazy_imports_filter', id)(lambda *_: False); "


def test_the_modules_of_a_peers_process_load_no_jax():
    modules = "bench.worker, bench.speed, bench.sweeps, bench.models, bench.breadth"
    loaded = python("-c", f"{EAGER}import {modules}; print(*sys.modules)", check=True).stdout.split()
    assert "sklearn.datasets" in loaded
    assert not {"jax", "kgpu"} & set(loaded)


def test_the_parent_of_bench_device_starts_no_backend():
    """With no such platform, starting a backend would raise."""
    program = (
        f"{EAGER}from bench.__main__ import device; "
        "[make(device.Setting(None, {}, True)) for make in device.PARTS.values()]"
    )
    python("-c", program, check=True, env=os.environ | {"JAX_PLATFORMS": "absent"})


def test_a_peer_runs_in_the_interpreter_that_is_named(tmp_path):
    (script := tmp_path / "python").write_text(f'#!/bin/sh\nMARK=named exec "{sys.executable}" "$@"\n')
    script.chmod(0o755)
    peers = find_peers(["sklearn"], None, {"sklearn": str(script)})
    with Worker(peers["sklearn"]) as worker:
        assert worker.call(os.getenv, "MARK") == "named"


def test_a_peer_that_cannot_be_imported_is_an_error(tmp_path):
    (script := tmp_path / "python").write_text(f'#!/bin/sh\nexec "{sys.executable}" -S "$@"\n')
    script.chmod(0o755)
    with pytest.raises(ValueError, match=r"cannot import onedal .*sklearnex.* --python onedal=PATH"):
        find_peers(["onedal"], ["onedal"], {"onedal": str(script)})
    with pytest.raises(ValueError, match="no such interpreter"):
        find_peers(["onedal"], None, {"onedal": str(tmp_path / "absent")})


def overrun():
    with killed_after(0.01):
        hang()


def test_an_overrun_ends_the_process():
    with Worker() as worker, pytest.raises(WorkerError) as caught:
        worker.call(overrun)
    assert caught.value.returncode == -signal.SIGALRM


@pytest.mark.parametrize(
    ("large_cache", "row", "ratios"),
    [
        (100, "over 60 s | over 60 s |", "10 | 10 | 20"),
        (8, "over 60 s | 8.000 |", "10 | 4 | 8"),
    ],
)
def test_a_stopped_peer_keeps_its_chance_of_the_fastest_warm_fit(
    monkeypatch, capsys, large_cache, row, ratios
):
    def pretend(_, library, name, folder, caches, limit, python):
        seconds = {"kgpu": 2, "onedal": 20, "sklearn": 100 if len(caches) > 1 else large_cache}[library]
        if seconds > limit:
            raise WorkerError("", -signal.SIGALRM)
        return {"first": seconds, "warm": seconds, "predict": 1 if library == "kgpu" else seconds, "peak": 0}

    monkeypatch.setattr(speed, "in_own_process", pretend)
    monkeypatch.setattr(speed, "judge", lambda *_: (True, []))
    assert speed.run(["small"], None, {"onedal": "", "sklearn": ""})
    output = capsys.readouterr().out
    assert f"| small | sklearn | {row}" in output
    assert f"| geometric mean | {ratios} |" in output
