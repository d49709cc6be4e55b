"""The code of docs/lessons.md, and the rich output in a notebook."""

import runpy
import sys
from pathlib import Path

import nbclient
import nbformat
import pytest
from PIL import Image

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

ROOT = Path(__file__).parents[2]


def test_lesson_results_support_their_text(tmp_path):
    script = runpy.run_path(str(ROOT / "scripts/lessons.py"))
    lessons = {}
    for image_path, namespace in script["run_lessons"]():
        script["save_figure"](namespace["ax"].figure, tmp_path / image_path)
        with Image.open(tmp_path / image_path) as rendered, Image.open(ROOT / "docs" / image_path) as committed:
            assert rendered.size == committed.size
        lessons[Path(image_path).stem] = namespace
    assert lessons.keys() == {path.stem for path in (ROOT / "docs/lessons").iterdir()}

    def get_losses(lesson):
        return [run.loss for run in lessons[lesson]["runs"]]

    assert [run.steps for run in lessons["methods"]["runs"]] == [20, 200, 2000]
    assert [run.diverged for run in lessons["rates"]["runs"]] == [False, False, False, True]
    assert max(get_losses("schedules")[2:]) < min(get_losses("schedules")[:2])
    assert lessons["scaling"]["scaled"].excess < 1e-6
    assert lessons["scaling"]["raw"].excess > 0.1
    assert get_losses("momentum")[1] < get_losses("momentum")[0]
    assert get_losses("degree") == sorted(get_losses("degree"), reverse=True)
    assert 1 < lessons["degree"]["runs"].best.options.degree < 8
    assert lessons["penalties"]["ridge"].theta.all()
    assert not lessons["penalties"]["lasso"].theta.all()
    mse_error, *robust_errors = (abs(run.theta[1] - 3) for run in lessons["outliers"]["runs"])
    assert mse_error > 3 * max(robust_errors)
    classifiers = lessons["decision-boundary"]
    assert all(classifiers[name].training_scores["accuracy"][0] > 0.85 for name in ("linear", "quadratic"))


def test_notebook_displays_tables_plots_and_animations(monkeypatch):
    monkeypatch.delenv("MPLBACKEND", raising=False)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    expected_outputs = {
        "import torch_gd as gd; runs = gd.compare([1, 2, 3], [2, 4, 7], vary={'lr': [0.01, 0.1]}); runs": "<table",
        "runs[0]": "<table",
        "gd.step_table(runs[0], 2)": "<table",
        "gd.animate(runs, frames=2)": "data:image/gif",
        "ax = gd.plots.contour(runs)": "image/png",
        "gd.plots.loss(runs)": "image/png",
    }
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code) for code in expected_outputs])
    client = nbclient.NotebookClient(notebook, timeout=300)
    client.km = client.create_kernel_manager()
    client.km.kernel_spec.argv[0] = sys.executable
    client.execute(cleanup_kc=True)
    for cell, expected in zip(notebook.cells, expected_outputs.values(), strict=True):
        outputs = [output["data"] for output in cell.outputs if "data" in output]
        assert sum("image/png" in data for data in outputs) == (expected == "image/png"), cell.source
        assert any(expected in data or expected in data.get("text/html", "") for data in outputs), cell.source
