"""The CSV that `predict` writes."""

import csv
import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from table_helpers import use_one_block_per_line

from torch_gd.cli import main
from torch_gd.config.data import Data
from torch_gd.errors import DataError
from torch_gd.tables.encoding import Encoding
from torch_gd.tables.predictions import write_predictions

ENCODING = Encoding(("area", "side"), ("rent",), ("area", "rent", "side"), {"side": ("east", "west")})


def predict_file(path, encoding=ENCODING, output=None):
    output = output or io.BytesIO()
    weights = np.array([2.0, 100.0])[: len(encoding.names)]
    notices = write_predictions(path, Data(path=str(path), target="rent"), encoding, lambda X: X @ weights, output)
    return list(csv.reader(io.StringIO(output.getvalue().decode(), newline=""))), " ".join(notices)


@pytest.fixture(params=["one block", "many blocks"])
def predict(request, tmp_path, monkeypatch):
    if request.param == "many blocks":
        use_one_block_per_line(monkeypatch)

    def predict(text, *arguments):
        (tmp_path / "new.csv").write_bytes(text.encode())
        return predict_file(tmp_path / "new.csv", *arguments)

    return predict


def test_input_rows_are_copied_unchanged(predict):
    rows, notices = predict("id,Side,area\n007,west,1.50\n008,east,\n,,\n009,north,2\n010,East,-3\n\n")
    assert rows == [
        ["id", "Side", "area", "prediction"],
        ["007", "west", "1.50", "103.0"],
        ["008", "east", "", ""],
        ["", "", "", ""],
        ["009", "north", "2", ""],
        ["010", "East", "-3", "-6.0"],
    ]
    assert "1 in 'area'" in notices
    assert "'north'" in notices


@pytest.mark.parametrize("text", ["1,9,west\n2,9,east\n", "1,west\n2,east\n", "area;side\n1,0;west\n2,0;east\n"])
def test_header_and_target_are_optional(predict, text):
    assert [row[-1] for row in predict(text)[0]] == ["prediction", "102.0", "4.0"]


def test_single_column_is_not_split(predict):
    rows, _ = predict("floor area\n1,5\n\n2\n", Encoding.from_numeric_columns(["floor area"], ["rent"]))
    assert rows[1:] == [["1,5", "3.0"], ["", ""], ["2", "4.0"]]


def test_formulas_are_escaped(predict):
    rows, _ = predict('@who,area,side,prediction\n=1+1,-1,east,"a\rb"\n-cmd,+2,east,x\n')
    assert rows[0] == ["'@who", "area", "side", "prediction (input)", "prediction"]
    assert rows[1:] == [["'=1+1", "-1", "east", "a\nb", "-2.0"], ["'-cmd", "+2", "east", "x", "4.0"]]


def test_control_characters_are_escaped_on_terminal(predict):
    class Terminal(io.BytesIO):
        def isatty(self):
            return True

    assert predict("who,area,side\n\x1b[2J,1,east\n", ENCODING, Terminal())[0][1][0] == "\\x1b[2J"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("area,b\n1,2\n", "needs 'side'"),
        ("1,2,3,4\n", "by position"),
        ("area,side\n1o,east\n", "row 2: '1o'"),
    ],
)
def test_invalid_file_raises(predict, text, message):
    with pytest.raises(DataError, match=message):
        predict(text)


def test_typed_files_are_written_in_chunks(tmp_path, set_limits):
    set_limits(table_chunk_cells=256)
    expected = [str(2.0 * i) for i in range(200)]
    table = pa.table({"id": [2**60 + 1, None] * 100, "side": ["east"] * 200, "area": np.arange(200)})
    pq.write_table(table, tmp_path / "new.parquet")
    rows, _ = predict_file(tmp_path / "new.parquet")
    assert [row[-1] for row in rows[1:]] == expected
    assert rows[1][0] == str(2**60 + 1)
    np.save(tmp_path / "new.npy", np.arange(200, dtype=np.float32))
    rows, _ = predict_file(tmp_path / "new.npy", Encoding.from_numeric_columns(["column 1"], ["column 2"]))
    assert [row[-1] for row in rows[1:]] == expected


@pytest.mark.parametrize(("flags", "column_count"), [([], 1), (["--interval", "0.9"], 3)])
def test_only_flag_omits_input_columns(tmp_path, capsys, flags, column_count):
    path, run = tmp_path / "t.csv", str(tmp_path / "run")
    path.write_text("area,rent\n1,2\n2,5\n,6\n4,8\n5,11\n")
    assert main(["fit", str(path), "--target", "rent", "--out", run, "data.missing=drop"]) == 0

    def rows(*arguments):
        capsys.readouterr()
        assert main(["predict", run, str(path), *flags, *arguments]) == 0
        return list(csv.reader(io.StringIO(capsys.readouterr().out)))

    only = rows("--only")
    assert only == [row[2:] for row in rows()]
    assert (only[0], only[3]) == (["prediction", "lower", "upper"][:column_count], [""] * column_count)
