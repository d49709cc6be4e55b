"""scripts/gpu.py, run on the CPU with a small dataset."""

import importlib
from pathlib import Path

import pytest


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts")
    monkeypatch.setenv("BENCHMARK_DEVICE", "cpu")
    monkeypatch.setenv("BENCHMARK_ROWS", "2000")
    return importlib.import_module("gpu")


def test_main_continues_after_failed_case(script, monkeypatch, capfd):
    original_run_case = script.run_case

    def run_case(case, timeout):
        monkeypatch.setenv("BENCHMARK_ROWS", "0" if case == "passes" else "2000")
        return original_run_case(case, timeout)

    monkeypatch.setattr(script, "run_case", run_case)
    monkeypatch.setattr("sys.argv", ["gpu.py", "passes", "agreement"])
    assert script.main() == 1
    table = [line for line in capfd.readouterr().out.splitlines() if line.startswith("|")]
    assert len({line.count("|") for line in table}) == 1
    assert "failed with status 1" in table[2]
    assert ["θ differs by" in line for line in table[3:]] == [True] * len(script.gpu_checks.FIT_OPTIONS)


def test_report_continues_after_failed_measurement(script, capsys):
    measurements = {"first": lambda: 1 / 0, "second": lambda: script.gpu_table.Measurement("done")}
    with pytest.raises(SystemExit, match="Failed: first"):
        script.gpu_table.report_measurements("", measurements)
    first_row, second_row = capsys.readouterr().out.splitlines()
    assert "ZeroDivisionError" in first_row
    assert "done" in second_row


def test_run_case_reports_timeout(script):
    assert script.run_case("agreement", timeout=0).startswith("not run")
    assert script.run_case("agreement", timeout=1e-3).startswith("timed out")
