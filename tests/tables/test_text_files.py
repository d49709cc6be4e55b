"""Text files and workbooks, in the variants that applications write."""

import gzip
from dataclasses import replace

import numpy as np
import pytest
from table_helpers import read_arrays, use_one_block_per_line

from torch_gd.config.data import Data
from torch_gd.errors import DataError
from torch_gd.tables.encoding import Encoding
from torch_gd.tables.files import load_table
from torch_gd.tables.fingerprint import compute_fingerprint

BODY = "1.5,east,10\n2.25,west,20.5\n-3,east,30\n4,west,40\n"
CLEAN = "área,side,rent\n" + BODY
X, Y = [[1.5, 0], [2.25, 1], [-3, 0], [4, 1]], [10, 20.5, 30, 40]


@pytest.fixture(params=["one block", "many blocks"])
def load_text(request, tmp_path, monkeypatch):
    """Return a loader that parses one block, or many blocks like a large file."""
    if request.param == "many blocks":
        use_one_block_per_line(monkeypatch)

    def load_text(content, target="rent", trained_encoding=None, name="t.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return load_table(Data(path=str(tmp_path / name), target=target, **options), trained_encoding)

    return load_text


def get_values(loaded):
    X, y, _ = read_arrays(loaded)
    return X.tolist(), y.tolist()


def use_decimal_commas(text, separator=";"):
    return text.replace(",", separator).replace(".", ",")


FILE_VARIANTS = {
    "clean": CLEAN,
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "cp1252": CLEAN.encode("cp1252"),
    "utf-16": CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "gzip": gzip.compress(CLEAN.encode(), mtime=0),
    "old mac lines": CLEAN.replace("\n", "\r"),
    "decimal commas": use_decimal_commas(CLEAN),
    "decimal commas and spaces": use_decimal_commas(CLEAN, " "),
    "spaces before quotes": CLEAN.replace(",", ", ").replace("east", '"east"'),
    "single quotes": CLEAN.replace("east", "'east'").replace("west", "'west'"),
    "pipes": CLEAN.replace(",", "|"),
    "aligned with spaces": " " + CLEAN.replace(",", "   ").replace("\n", " \n "),
    "title": "Rents, by side; 2025\n\n" + CLEAN,
    "padded title and rows": "Rents,,\n,,\n" + CLEAN.replace("\n-3", "\n,,\n\n-3") + ",,\n",
    "separator line": "sep=;\n" + use_decimal_commas(CLEAN),
    "total and remark": CLEAN + ",Total,100.5\n\nSource: a survey\n",
    "a total with more words": CLEAN + "4.75,Total rents,100.5\n",
    "a total with no label": CLEAN + "4.75,,100.5\n",
    "a total on top": CLEAN.replace("rent\n", "rent\n4.75,Total,100.5\n"),
    "subtotals": CLEAN.replace("\n-3", "\n3.75,Subtotal,30.5\n-3") + "1,Subtotal,70\n4.75,All total,100.5\n",
    "statistics": CLEAN + "4.75,Total,100.5\n1.9,Median,25.25\n",
    "comments": "# made today, by me\n" + CLEAN.replace("\n-3", "\n# checked\n-3"),
    "empty columns": "".join(f",{line},\n" for line in CLEAN.splitlines()),
    "rows that end in a comma": "área,side,rent\n" + BODY.replace("\n", ",\n"),
    "spaces and case": " área , side,RENT \n" + BODY.replace(",", " , "),
    "row numbers": ",área,side,rent\n" + "".join(f"{i},{row}\n" for i, row in enumerate(BODY.split())),
    "row names from R": "área,side,rent\n" + "".join(f"{i},{row}\n" for i, row in enumerate(BODY.split())),
    "money": CLEAN.replace("-3", "(3)").replace(",10", ",$10").replace(",20.5", ",$20.50"),
}


@pytest.mark.parametrize("variant", FILE_VARIANTS)
def test_file_variants_equal_clean_file(load_text, variant):
    loaded = load_text(FILE_VARIANTS[variant])
    assert get_values(loaded) == (X, Y)
    assert loaded.encoding.names == ["área", "side=west"]


@pytest.mark.parametrize("text", [BODY, use_decimal_commas(BODY), use_decimal_commas(BODY, "\t"), "Rents\n" + BODY])
def test_first_row_is_data_without_header(load_text, text):
    loaded = load_text(text, target=3)
    assert get_values(loaded) == (X, Y)
    assert loaded.encoding.names == ["column 1", "column 2=west"]


def test_savetxt_header_is_detected(load_text):
    assert load_text("# a b\n1 2\n3 4\n", target="b").encoding.names == ["a"]


def test_file_name_is_not_a_glob(load_text):
    assert get_values(load_text(CLEAN, name="it's [a]*; --.csv")) == (X, Y)


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ('a,rent\n"1,234.5",1\n"2,000",2\n', {}, [1234.5, 2000]),
        ('a,rent\n"1,234",1.5\n"2,000",2\n', {}, [1234, 2000]),
        ("a;rent\n1.234;1,5\n2.000;2\n", {}, [1234, 2000]),
        ("a;rent\n1.234;1\n2.000;2\n", {"decimal": "."}, [1.234, 2]),
        ("a;rent\n1.234;1\n2.000;2\n", {"decimal": ","}, [1234, 2000]),
        ("a;rent\n1 234,5;1\n−2;2\n", {}, [1234.5, -2]),
        ("a,rent\n1.234,1\n2.000,2\n", {}, [1.234, 2]),
        ("a,rent\n50%,1\n25%,2\n", {}, [0.5, 0.25]),
        ("a,rent\n￥120,1\n¥80,2\n", {}, [120, 80]),
        ("a,rent\n74 bhp,1\nnull bhp,2\n80.5bhp,3\n bhp,4\n", {"missing": "drop"}, [74, 80.5]),
        ("a;rent\n1,5 m²;1\n1.200,5 m²;2\n", {}, [1.5, 1200.5]),
        ("a,rent\n120万,1\n85.5万,2\n", {}, [120, 85.5]),
        ("a,rent\nTRUE,1\nfalse,2\n", {}, [1, 0]),
    ],
)
def test_number_formats_are_parsed(load_text, text, options, expected):
    assert [row[0] for row in get_values(load_text(text, **options))[0]] == expected


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (CLEAN + "5..5,east,1\n", {}, r"'área', row 6: '5\.\.5' is not a number"),
        (CLEAN + "5,east,ask\n", {}, "'rent', row 6: 'ask' is not a number"),
        (CLEAN + '"5,5",east,1\n', {}, "'5,5' is not a number.*decimal mark"),
        (CLEAN + "inf,east,1\n", {}, "row 6: 'inf' is not finite"),
        (CLEAN + "5,5,east,1\n", {}, "Row 6 has 4 cells"),
        (CLEAN + '5,"east,1\n6,west,2\n', {}, "Close its quote"),
        (CLEAN, {"target": "rant"}, "Did you mean 'rent'.*'área', 'side', 'rent'"),
        (CLEAN, {"target": "side"}, "target must be a column of numbers"),
        (CLEAN, {"features": ["rent"]}, "is the target"),
        (CLEAN, {"separator": ";;"}, "data.separator"),
        (CLEAN, {"encoding": "utf-9"}, "data.encoding"),
        pytest.param(CLEAN.encode("utf-16-le"), {}, "data.encoding", id="utf16_without_bom"),
        (CLEAN, {"sample_weight": "área"}, "row 4: '-3' is a weight below 0"),
        ("a;rent\n1.234;1\n2.000;2\n", {}, "data.decimal"),
        ('a,rent\n"1,234",1\n"2,000",2\n', {}, "data.decimal"),
        ('a,rent\n1.234,1\n2.125,2\n"3,5",3\n', {}, "data.decimal"),
        ("a\trent\n1\t150.000 €\n2\t215.500 €\n", {}, "data.decimal"),
        ("a,b,rent\n1,u,\n2,v,\n3,u,\n4,v,\n", {}, "No row is left.*4 in 'rent'"),
        ("a,rent\n$1,1\n€2,2\n", {}, "mixes units"),
        ("a,rent\n1 kg,1\n2 kg,2\n3 kg,3\n4 kg,4\n5 lb,5\n", {}, "mixes units: 'kg', 'lb'"),
        ("a,rent\n1 sqft,1\n" + "".join(f"{i} sq ft,{i}\n" for i in range(30)), {}, "mismatch is in row 2: '1 sqft'"),
        ("a,rent\n0,1\n2%,2\n3%,3\n4,4\n5%,5\n", {}, "mismatch is in row 5: '4'"),
        ("a,rent\n1,1\n2,2\n3,TBD\n4,4\n", {}, r"'TBD' is not a number.* data.missing_values=\[TBD\]"),
        ("a,rent\n1,1\n2,2\n3,on hold\n4,4\n", {}, r"""'data.missing_values=\["on hold"\]'"""),
        ("a,rent\n1,1\n2,2\n3o,3\n4,4\n", {}, "row 4: '3o' is not a number"),
        ("a,rent,rent\n1,2,3\n4,5,6\n", {}, "several columns are named 'rent'"),
        ("0,1,2\n5,3,8\n2,9,4\n", {"target": 3}, "data.header"),
        ("1 2 3\n4 5 6\n7 9\n1 5 2\n", {"target": 1}, "Row 3 has 2 cells"),
        ("1.5  2\t7\n2.5  3\t8\n3.5  4\t2\n", {"target": 2}, "data.separator"),
        ("a,b,rent\n1,,1\n,2,2\n", {"missing": "drop"}, "No row is left.*1 in 'a', 1 in 'b'"),
        ("a,rent\n", {}, "no rows"),
        ("", {}, "empty"),
        pytest.param(bytes(range(256)), {}, "not .*text", id="binary"),
        pytest.param(FILE_VARIANTS["gzip"][:-9], {}, "gzip file cannot be read", id="truncated_gzip"),
        pytest.param(b"PK\x03\x04 cut short", {}, "workbook", id="truncated_zip"),
    ],
)
def test_error_names_cause(load_text, text, options, message):
    with pytest.raises(DataError, match=message):
        load_text(text, **options)


def test_excluded_columns_and_rows_are_reported(load_text):
    loaded = load_text(
        "who,when,due date,spare,a,kind,rent\n"
        "Ann,2025-01-31,45001,,1,b,1\nBo,3 Feb 2025,45002,,NA,a,2\nCy,2025-01-31,45003,,3,c,3\n"
        "Di,1/2/2025,45004,,4,?,4\nEd,2025-01-31,45005,,5,None,5\nFay,2025-01-31,45006,,6,B,6\n",
        missing="drop",
        dates=[],
        exclude="due date",
    )
    # The only row of kind a is left out, so a is no level.
    assert loaded.encoding.levels["kind"] == ("None", "b", "c")
    assert get_values(loaded) == ([[1, 1, 0], [3, 0, 1], [5, 0, 0], [6, 1, 0]], [1, 3, 5, 6])
    message = " ".join(loaded.notices)
    for fragment in ("'who': identifier", "'when': dates", "'spare': empty", "letter case"):
        assert fragment in message
    assert "2 rows with a missing cell (1 in 'a', 1 in 'kind')" in message


@pytest.mark.parametrize(
    ("body", "count"),
    [
        ("Shell,5,1\nBP,4,2\nTotal,7,9\nEni,1,1\n", 4),
        ("p,1,2\nq,2,4\nr,3,6\ns,6,12\n", 4),
        ("p,-2,-4\nq,-1,-2\nr,1,2\ns,2,4\nt,3,6\nu,3,6\n", 6),
        ("p,1,2\nq,2,4\nr,3,7\ns,4,8\nt,5,9\nEverywhere,15,30\n", 5),
        ("p,1,2\nq,2,4\n# r,3,999\ns,4,8\n", 3),
    ],
)
def test_only_non_data_rows_are_skipped(load_text, body, count):
    loaded = load_text("name,a,rent\n" + body)
    assert loaded.dataset.n_samples == count
    assert ("Skipped" in " ".join(loaded.notices)) == (count < body.count("\n"))


def test_words_with_month_prefix_are_categories(load_text):
    text = "a,b,rent\n" + "".join(f"Market {i % 2},Junior {i % 3 // 2},{i}\n" for i in range(6))
    assert load_text(text).encoding.names == ["a=Market 1", "b=Junior 1"]


@pytest.mark.parametrize(
    ("trained", "new", "expected"),
    [
        ("10%", "25%", 0.25),
        ("10%", "0.25", 0.25),
        ("10%", "25", "trained on percentages"),
        ("10", "25%", "trained on plain numbers"),
        ("$10", "25", 25),
        ("$10", "€25", r"trained on \$"),
        ("10 CC", "25CC", 25),
        ("10 CC", "25", 25),
        ("10 CC", "2 L", "is in L, but the model was trained on CC"),
        ("10", "2 L", "trained on plain numbers"),
        ("10,5", "25,5", 25.5),
        ("10,5", "25.000", "data.decimal"),
        ("10.5", "25.000", 25),
    ],
)
def test_new_file_must_use_trained_units(load_text, trained, new, expected):
    stored = Encoding.from_json(load_text(f"a;rent\n{trained};1\n{trained};2\n").encoding.to_json())
    text = f"a\trent\n{new}\t1\n{new}\t2\n"
    if isinstance(expected, str):
        with pytest.raises(DataError, match=expected):
            load_text(text, trained_encoding=stored)
    else:
        assert get_values(load_text(text, trained_encoding=stored))[0][0] == [expected]


def test_options_select_columns(load_text):
    text = "a,b,c,w,rent\n1,10,7,2,1\n2,9,8,0,2\n3,10,9,1,3\n"
    loaded = load_text(text, exclude=[3], categorical=["B"], sample_weight="w")
    assert loaded.encoding.names == ["a", "b=10"]
    assert read_arrays(loaded, 0, 3)[2].tolist() == [2, 0, 1]
    assert get_values(load_text(text, features=["c", 1]))[0] == [[7, 1], [8, 2], [9, 3]]


def test_validation_file_is_matched_by_name(load_text):
    stored = Encoding.from_json(load_text(CLEAN, missing="drop").encoding.to_json())
    assert get_values(load_text("rent,Side,extra,área\n1,west,x,2\n", trained_encoding=stored)) == ([[2, 1]], [1])
    with pytest.raises(DataError, match=r"'side', row 2: 'north'.*'east', 'west'"):
        load_text("rent,side,área\n1,north,2\n", trained_encoding=stored)
    with pytest.raises(DataError, match="needs 'side'"):
        load_text("rent,área\n1,2\n", trained_encoding=stored)


def test_format_1_encoding_loads(load_text):
    stored = {
        "inputs": ["área", "side"],
        "levels": {"side": ["east", "west"]},
        "units": {},
        "target": "rent",
        "columns": ["área", "side", "rent"],
        "decimal_comma": False,
    }
    assert Encoding.from_json(stored) == replace(load_text(CLEAN, missing="drop").encoding, ranges={})
    with pytest.raises(DataError, match="damaged"):
        Encoding.from_json(stored | {"inputs": "área"})


def test_fingerprint_depends_on_values_and_order(load_text):
    header, *rows = CLEAN.splitlines()
    fingerprint = compute_fingerprint(load_text(use_decimal_commas(CLEAN)).dataset)
    assert compute_fingerprint(load_text(CLEAN).dataset) == fingerprint
    assert compute_fingerprint(load_text(CLEAN.replace("40", "41")).dataset) != fingerprint
    assert compute_fingerprint(load_text("\n".join([header, *rows[::-1]])).dataset) != fingerprint


def test_workbook_sheet_is_selected(tmp_path):
    book = pytest.importorskip("openpyxl").Workbook()
    book.active.append(["Read me first"])
    rows = [["Rents"], [], ["área", "side", "rent"]]
    rows += [[area, "west" if west else "east", rent] for (area, west), rent in zip(X, Y, strict=True)]
    sheet = book.create_sheet("2025")
    for row in rows:
        sheet.append([None, *row])
    path = str(tmp_path / "t.xlsx")
    book.save(path)
    assert get_values(load_table(Data(path=path, target="rent"))) == (X, Y)
    book.copy_worksheet(sheet)
    book.save(path)
    with pytest.raises(DataError, match=r"data\.sheet"):
        load_table(Data(path=path, target="rent"))
    assert get_values(load_table(Data(path=path, target="rent", sheet=2025))) == (X, Y)


def test_numbers_round_trip_exactly(load_text):
    table = np.random.default_rng(0).normal(size=(50, 2)) * [1e-9, 1e12]
    loaded = load_text("".join(f"{a!r},{b!r}\n" for a, b in table.tolist()), target=2)
    assert get_values(loaded) == (table[:, :1].tolist(), table[:, 1].tolist())


def test_shards_with_different_units_raise(tmp_path):
    (tmp_path / "a.csv").write_text("a,rent\n" + "".join(f"{i} kg,{i}\n" for i in range(30)))
    (tmp_path / "b.csv").write_text("a,rent\n,1\n2 lb,2\n3 lb,3\n")
    with pytest.raises(DataError, match=r"mixes units: 'kg', 'lb'.* row 3 of 'b\.csv': '2 lb'"):
        load_table(Data(path=str(tmp_path), target="rent"))


def test_distant_cell_raises_before_workbook_is_opened(tmp_path, monkeypatch):
    book = pytest.importorskip("openpyxl").Workbook()
    for row in [["a", "rent"], [1, 2], [2, 5]]:
        book.active.append(row)
    book.active["CQ1000000"].number_format = "0.0"  # a format alone makes no cell
    book.save(path := str(tmp_path / "t.xlsx"))
    monkeypatch.setattr("torch_gd.tables.memory.get_free_memory", lambda: 2**30)
    assert load_table(Data(path=path, target="rent")).dataset.n_samples == 2
    book.active["CQ1000000"] = "stray"
    book.save(path)
    monkeypatch.setattr("torch_gd.tables.readers.workbook.CalamineWorkbook", None)
    with pytest.raises(DataError, match=r"1,000,000 rows by 95 columns.*stray cells"):
        load_table(Data(path=path, target="rent"))
