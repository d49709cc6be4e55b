"""Imputation, levels, dates and text encodings."""

import csv
import io
import json
from datetime import date
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from table_helpers import read_arrays, reload_encoding

from torch_gd.config.data import Columns, Data
from torch_gd.errors import DataError
from torch_gd.tables.files import load_table
from torch_gd.tables.fingerprint import compute_fingerprint
from torch_gd.tables.frames import encode_frame, encode_frame_features
from torch_gd.tables.migration import load_format_1_table
from torch_gd.tables.predictions import write_predictions

pd = pytest.importorskip("pandas")
MISSING_VALUES_CSV = "size,age,zone,y\n1,10,n,1\n3,20,s,2\n,30,s,3\n8,60,,4\n1000,1000,w,\n"


@pytest.fixture
def load_csv(tmp_path):
    def load_csv(content, trained_encoding=None, all_levels=False, target="y", **options):
        (tmp_path / "t.csv").write_bytes(content.encode() if isinstance(content, str) else content)
        return load_table(Data(path=str(tmp_path / "t.csv"), target=target, **options), trained_encoding, all_levels)

    return load_csv


def get_features(table):
    return read_arrays(table)[0].tolist()


def predict_csv(path, encoding, predict=lambda X: X.sum(1), **options):
    out = io.BytesIO()
    notices = write_predictions(path, Data(path=str(path), target=1), encoding, predict, out, **options)
    return list(csv.reader(io.StringIO(out.getvalue().decode()))), " ".join(notices)


def test_missing_values_are_imputed_from_kept_rows(load_csv):
    table = load_csv(MISSING_VALUES_CSV)
    assert table.encoding.names == ["size", "size (missing)", "age", "zone=s", "zone=(missing)"]
    assert get_features(table) == [[1, 0, 10, 0, 0], [3, 0, 20, 1, 0], [4, 1, 30, 1, 0], [8, 0, 60, 0, 1]]
    assert table.encoding.one_hot_mask.tolist() == [False, False, False, True, True]
    assert table.encoding.categorical_slices == {"zone": slice(3, 5)}
    message = " ".join(table.notices)
    assert "Left out 1 row with a missing cell (1 in 'y')" in message
    assert "Kept 2 rows" in message
    assert reload_encoding(table) == table.encoding


def test_unseen_level_and_new_missing_value_get_training_average(load_csv, tmp_path):
    encoding, text = reload_encoding(load_csv(MISSING_VALUES_CSV)), "size,age,zone,y\n,,w,1\n2,5,NA,1\n"
    expected = [[4, 1, 30, 0.5, 0.25], [2, 0, 5, 0, 1]]
    new_table = load_csv(text, encoding)
    assert get_features(new_table) == expected
    assert "'w'" in " ".join(new_table.notices)
    assert encode_frame_features(pd.read_csv(tmp_path / "t.csv"), encoding)[0].tolist() == expected
    assert encode_frame_features({"size": None, "age": np.nan, "zone": "w"}, encoding)[0].tolist() == expected[:1]
    lists = {"size": [None, 2], "age": np.array([np.nan, 5]), "zone": ["w", None]}
    assert encode_frame_features(lists, encoding)[0].tolist() == expected
    rows, notices = predict_csv(tmp_path / "t.csv", encoding, lambda X: X[:, :2], output_names=("y", "upper"))
    assert rows[:2] == [["size", "age", "zone", "y (input)", "y", "upper"], ["", "", "w", "1", "4.0", "1.0"]]
    assert "training average" in notices


def test_weighted_imputation_equals_repeated_rows(load_csv):
    weighted = load_csv("a,k,w,y\n1,p,3,1\n5,q,1,2\n,q,1,3\n", sample_weight="w").encoding
    repeated = load_csv("a,k,y\n" + "1,p,1\n" * 3 + "5,q,2\n,q,3\n").encoding
    assert (weighted.means, weighted.shares) == (repeated.means, repeated.shares) == ({"a": 2}, {"k": (0.6, 0.4)})


def test_missing_values_option_adds_markers(load_csv):
    text = "a;b;k;y\n-200,0;1,5;p;1\n2,5;Unknown;unknown;2\n3,5;2,5;p;3\n9;9;p;-200\n"
    table = load_csv(text, missing_values=[-200, "unknown"])
    assert get_features(table) == [[3, 1, 1.5, 0, 0], [2.5, 0, 2, 1, 1], [3.5, 0, 2.5, 0, 0]]
    assert encode_frame_features({"a": -200, "b": 1, "k": "p"}, reload_encoding(table))[0].tolist() == [[3, 1, 1, 0, 0]]
    single = pd.DataFrame({"a": np.array([1, -99.9, 3], "f4")})
    assert get_features(encode_frame(single, np.ones(3), columns=Columns(missing_values=-99.9)))[1] == [2, 1]


@pytest.mark.parametrize(
    ("all_levels", "levels", "count"),
    [(False, "auto", 1), (True, "auto", 2), (False, "all", 2), (True, "drop_first", 1)],
)
def test_first_level_is_kept_on_request(load_csv, all_levels, levels, count):
    table = load_csv("k,y\np,1\nq,2\np,3\n", all_levels=all_levels, levels=levels)
    assert table.encoding.names == ["k=p", "k=q"][-count:]
    assert get_features(table)[0] == [1, 0][-count:]


@pytest.mark.parametrize(
    ("cells", "levels"),
    [
        (["AA", "Aa", "aa"] * 5, ("AA", "Aa", "aa")),
        (["AA", "Aa", "aa", "other"] * 5, ("AA", "Aa", "aa", "other")),
        (["AaBb", "AABB", "aabb", "Aabb"] * 5, ("AABB", "AaBb", "Aabb", "aabb")),
        (["Yes", "Yes", "yes", "No", "No", "NO"] * 5, ("No", "Yes")),
        (["m", "f"] * 30 + ["M"], ("f", "m")),
    ],
)
def test_letter_case_is_merged_for_words_but_not_codes(cells, levels):
    assert encode_frame(pd.DataFrame({"k": cells}), np.ones(len(cells))).encoding.levels["k"] == levels


def test_declared_categorical_keeps_na_level(load_csv):
    frame = pd.DataFrame({"k": pd.Categorical(["EU", "NA", None, "AS"]), "y": 1.0})
    table = encode_frame(frame, "y", columns=Columns(missing="drop"))
    assert (table.dataset.n_samples, table.encoding.levels["k"]) == (3, ("AS", "EU", "NA"))
    assert encode_frame_features({"k": "NA"}, reload_encoding(table))[0].tolist() == [[0, 1]]
    assert load_csv("k,y\nEU,1\nNA,2\n,3\n", categorical="k").encoding.levels["k"] == ("EU", "NA", "")
    assert load_csv("k,y\n4,1\nNA,2\n6,3\n", categorical="k").encoding.levels["k"] == ("4", "6", "")


@pytest.mark.parametrize("repeats", [2, 20_000])
def test_declared_codes_stay_distinct_for_any_file_size(load_csv, set_limits, repeats):
    set_limits(text_block_bytes=2**18)
    codes = ["01", "1", "1.1", "1.10", str(2**60), str(2**60 + 1)]
    table = load_csv("k,y\n" + "".join(f"{code},1\n" for code in codes) * repeats, categorical="k", levels="all")
    assert sorted(table.encoding.levels["k"]) == sorted(codes)
    assert_allclose(encode_frame_features({"k": "1.100"}, reload_encoding(table))[0], np.full((1, 6), 1 / 6))


@pytest.mark.parametrize("start", ["#", "//"])
def test_short_rows_with_comment_prefix_are_data(load_csv, tmp_path, start):
    rows = "".join(f"{start}{100 + i},{i},{2 * i}{',late' * (i % 3 == 0)}\n" for i in range(12))
    table = load_csv(f"order,x,y,note\n{rows}{start} checked by me\n", features="x")
    assert table.dataset.n_samples == 12
    assert "Skipped 1 comment row, at row 14" in " ".join(table.notices)
    assert [row[-1] for row in predict_csv(tmp_path / "t.csv", table.encoding)[0][1:]] == [f"{i}.0" for i in range(12)]


def test_multiline_cells_can_span_blocks(load_csv, tmp_path, set_limits):
    set_limits(text_block_bytes=100)
    text = "note,x,y\n" + "".join(f'"a ""b"",\nc\n\nd",{i},1\n12" pipe,{i},2\n\n' for i in range(40))
    table = load_csv(text.encode("utf-16"), features="x")
    assert get_features(table) == [[i // 2] for i in range(80)]
    rows, _ = predict_csv(tmp_path / "t.csv", table.encoding)
    assert [row[0] for row in rows[1:]] == ['a "b",\nc\n\nd', '12" pipe'] * 40
    with pytest.raises(DataError, match="row 122: 'x1'"):
        load_csv(text + "a,x1,1\n", features="x")


def test_merged_cells_fill_their_rows(tmp_path):
    book = pytest.importorskip("openpyxl").Workbook()
    for row in [
        [],
        ["Rents"],
        ["zone", "size", "y"],
        ["n", 1, 5],
        [None, 2, None],
        ["s", 3, 7],
        [None, 4, 8],
    ]:
        book.active.append([None, *row])
    for cells in ("B2:D2", "B4:B5", "B6:B7", "D4:D5"):
        book.active.merge_cells(cells)
    book.save(tmp_path / "t.xlsx")
    X, y, _ = read_arrays(load_table(Data(path=str(tmp_path / "t.xlsx"), target="y")), 0, 4)
    assert (X.tolist(), y.tolist()) == ([[0, 1], [0, 2], [1, 3], [1, 4]], [5, 5, 7, 8])


DAYS = pd.date_range("2023-12-05", periods=8, freq="9D")
DATE_FORMATS = [
    "%Y-%m-%d",
    "%Y%m%dT000000",
    "%Y%m%d",
    "%d/%m/%Y",
    "%m/%d/%y",
    "%d.%m.%Y",
    "%b %d, %Y",
    "%d-%b-%y",
]
DATE_FORMATS += [
    "%A, %d %B %Y",
    "%Y年%m月%d日",
    "%Y/%m/%d 12:00 AM",
    "%Y-%m-%dT02:00:00+02:00",
    "%Y-%m-%d 00:00:00Z",
]


@pytest.mark.parametrize("date_format", DATE_FORMATS)
def test_date_formats_give_days_since_epoch(load_csv, date_format):
    table = load_csv(pd.DataFrame({"sold": DAYS.strftime(date_format), "y": 1}).to_csv(index=False))
    assert_allclose(get_features(table), 19696 + 9 * np.arange(8)[:, None], rtol=1e-15)
    assert_allclose(
        encode_frame_features(pd.DataFrame({"sold": DAYS.as_unit("s")}), reload_encoding(table))[0], get_features(table)
    )


def test_ambiguous_day_order_is_not_guessed(load_csv):
    ambiguous = "sold,x,y\n01/02/2024,1,1\n03/02/2024,2,2\n"
    table = load_csv(ambiguous)
    assert table.encoding.names == ["x"]
    assert "data.day_first" in table.notices[0]
    assert get_features(load_csv(ambiguous, day_first=False)) == [[19724, 1], [19784, 2]]
    assert get_features(load_csv(ambiguous, reload_encoding(load_csv(ambiguous + "13/02/2024,1,1\n")))) == [
        [19754, 1],
        [19756, 2],
    ]
    with pytest.raises(DataError, match=r"row 2: '01/02/2024'.*data\.day_first"):
        load_csv(ambiguous, reload_encoding(load_csv("sold,x,y\n2024-01-01,1,1\n2024-01-02,1,1\n")))
    with pytest.raises(DataError, match="row 6: '02/15/2024' is not a date with the day first"):
        load_csv(ambiguous + "13/02/2024,1,1\n14/02/2024,1,1\n02/15/2024,1,1\n")


@pytest.mark.parametrize("zone", [None, "Asia/Tokyo"])
def test_date_parts_use_local_time(zone):
    frame = pd.DataFrame({"t": pd.to_datetime(["2024-01-01 07:00", "2024-03-03 23:30", None]).tz_localize(zone)})
    encoding = encode_frame(frame, np.ones(3), columns=Columns(dates=["trend", "month", "weekday", "hour"])).encoding
    assert encoding.levels == {
        "month(t)": ("1", "3", ""),
        "weekday(t)": ("1", "7", ""),
        "hour(t)": ("7", "23", ""),
    }
    X, _ = encode_frame_features(frame[:1], encoding)
    assert X[0].tolist() == pytest.approx([19723 + (-2 if zone else 7) / 24] + [0] * 7, rel=1e-14)


def test_frame_is_checked_against_trained_percentages(load_csv):
    encoding = reload_encoding(load_csv("share,y\n10%,1\n30%,2\n"))
    X, notices = encode_frame_features(pd.DataFrame({"share": [0.25]}), encoding)
    assert X.tolist() == [[0.25]]
    assert "as fractions" in notices[0]
    with pytest.raises(DataError, match=r"row 2: '25\.0'.*trained on percentages"):
        encode_frame_features(pd.DataFrame({"share": [0.5, 25]}), encoding)


def test_column_name_does_not_imply_date(load_csv):
    assert load_csv("sales to date,y\n30000,1\n45000,2\n").encoding.names == ["sales to date"]


def test_error_names_all_unreadable_columns(load_csv):
    rows = "".join(f"{i} {'kg' if i % 2 else 'lb'},{i if i else 'o'},{i} CC,1\n" for i in range(12))
    with pytest.raises(DataError, match=r"(?s)'net load' mixes.*'b', row 2.*data.exclude=\[\"net load\",b\]"):
        load_csv("net load,b,c,y\n" + rows)


@pytest.mark.parametrize(
    ("encoding", "name", "labels"),
    [
        ("gbk", "区域", ["朝阳", "海淀", "丰台"]),
        ("big5", "區域", ["大安區", "信義區", "中山區"]),
        ("shift_jis", "地域", ["新宿区", "しぶや", "港区"]),
        ("cp1251", "район", ["Центр", "Север", "Южный"]),
        ("cp1252", "Größe", ["München", "Köln", "Orléans"]),
        ("cp1252", "m²", ["café", "it’s", "a £"]),
        ("cp1252", "k", ["½", "à", "1\xa0200\xa0€ net"]),
        ("cp1252", "k", ["café", "a", "b"]),
        ("cp1252", "k", ["£", "a", "b"]),
        ("utf-16", "k", ["½", "à", "1\xa0200\xa0€ net"]),
        ("utf-32", "k", ["é", "a", "b"]),
        ("big5", "k", ["是", "否", "未知"]),
        ("utf-8", "k", ["é", "a", "b"]),
    ],
)
def test_text_encoding_is_detected(load_csv, encoding, name, labels):
    text = f"x,{name},y\n" + "".join(f"{i},{labels[i % 3]},{i / 7}\n" for i in range(900))
    assert load_csv(text.encode(encoding)).encoding.levels == {
        name: tuple(sorted(word.replace("\xa0", " ") for word in labels))
    }


def test_text_encoding_is_detected_in_late_block(load_csv, set_limits):
    set_limits(text_block_bytes=1000)
    text = "k,y\n" + "plain,1\n" * 1000 + "Köln,1\n"
    assert load_csv(text.encode("cp1252")).encoding.levels == load_csv(text).encoding.levels == {"k": ("Köln", "plain")}


def test_detected_encoding_is_reported_and_explicit_encoding_is_stored(load_csv):
    text = "面积,区域,价格\n50,朝阳,1\n60,海淀,2\n70,朝阳,2\n"
    assert (
        "as gb18030. If letters look wrong, set data.encoding" in load_csv(text.encode("gbk"), target="价格").notices[0]
    )
    table = load_csv(text.encode("gbk"), target="价格", encoding="gbk")
    assert (
        get_features(load_csv(text.encode("gbk"), reload_encoding(table)))
        == get_features(load_csv(text, reload_encoding(table)))
        == get_features(table)
    )


def test_multiple_targets_keep_precision(load_csv):
    X, y, _ = read_arrays(load_csv("a,b,c\n1,2,3\n4,,6\n7,8,9\n", target=["c", 2]), 0, 2)
    assert (X.tolist(), y.tolist()) == ([[1], [7]], [[3, 2], [9, 8]])
    frame = pd.DataFrame({"a": np.array([0.1, 0.2], "f4"), "b": np.ones(2, "f2"), "y": [2**30 + 1, 3], "w": 1})
    X, y, _ = read_arrays(encode_frame(frame, "y", "w"), 0, 2)
    assert (X.dtype, y.tolist()) == (np.float32, [2**30 + 1, 3])
    wide = encode_frame(frame, np.ones((2, 3)))
    assert wide.encoding.targets == ("y1", "y2", "y3")
    assert get_features(wide)[0][0] == float(np.float32(0.1))
    assert read_arrays(encode_frame(frame, None, encoding=encode_frame(frame, ["y", "w"]).encoding), 0, 1)[1].shape == (
        1,
        2,
    )


def test_documented_recipe_reproduces_features(load_csv):
    text = "size,sold,zone,y\n1 kg,2024-01-01,n,1\n,2024-01-05,s,2\n4 kg,2024-02-01,s,3\n"
    encoding = load_csv(text).encoding
    rules = json.loads(json.dumps(encoding.to_json()))

    def encode_row(row):
        for name in rules["inputs"]:
            cell = row[name]
            if levels := rules["levels"].get(name):
                one_hot = [cell == level for level in levels] if cell in levels else rules["shares"][name]
                yield from one_hot[rules["drop_first"] :]
                continue
            if not cell:
                yield rules["means"][name]
            elif name in rules["dates"]:
                yield (date.fromisoformat(cell) - date(1970, 1, 1)).days
            else:
                yield float(cell.removesuffix(rules["units"].get(name, "")))
            if name in rules["marked"]:
                yield not cell

    for row in [*csv.DictReader(io.StringIO(text)), {"size": "9 kg", "sold": "", "zone": "new"}]:
        assert_array_equal(encode_frame_features(row, encoding)[0], [list(encode_row(row))])


FORMAT_1 = Path(__file__).parents[1] / "format_1"


@pytest.mark.parametrize("run", ["run", "tables/no_rate", "tables/unfinished"])
def test_format_1_table_matches_stored_fingerprint(run):
    fingerprint, names = json.loads((FORMAT_1 / run / "run.json").read_text())["data"]
    data = Data(path=str((FORMAT_1 / run).parent / "table.csv"), target="price")
    table = load_format_1_table(data, names)
    assert (compute_fingerprint(table.dataset), table.encoding.names) == (fingerprint, names)
    assert compute_fingerprint(load_table(data, table.encoding).dataset) == fingerprint


def test_format_1_column_types_follow_stored_names(tmp_path):
    rows = ["45001,36 months,AA,1", "45002,60 months,aa,2", "45003,36 months,AA,3", "45004,60 months,B,4"] * 2
    (tmp_path / "t.csv").write_text("\n".join(["due date,term,k,y", *rows]))
    names = ["term=60 months", "k=B"]
    table = load_format_1_table(Data(path=str(tmp_path / "t.csv"), target="y"), names)
    assert (table.encoding.names, get_features(table)) == (names, [[0, 0], [1, 0], [0, 0], [1, 1]] * 2)


def test_format_1_keeps_comment_and_dtype_rules(tmp_path):
    (tmp_path / "t.csv").write_text("id,x,y,note\na,1,1,\n#7,2,2\nb,3,3,\nc,4,4,\n")
    data = Data(path=str(tmp_path / "t.csv"), target="y", features="x")
    assert get_features(load_format_1_table(data, ["x"])) == [[1], [3], [4]]
    pd.DataFrame({"x": np.ones(3, "f4"), "y": np.ones(3)}).to_parquet(tmp_path / "t.parquet")
    data = Data(path=str(tmp_path / "t.parquet"), target="y")
    assert load_table(data).dataset.dtype == torch.float32
    assert load_format_1_table(data, ["x"]).dataset.dtype == torch.float64


def test_format_1_treats_mixed_units_as_categorical(tmp_path):
    levels = [f"{rooms} {unit}" for rooms in range(1, 5) for unit in ("BHK", "RK")]
    (tmp_path / "t.csv").write_text("size,y\n" + "".join(f"{level},1\n" for level in levels * 2))
    names = [f"size={level}" for level in levels[1:]]
    assert load_format_1_table(Data(path=str(tmp_path / "t.csv"), target="y"), names).encoding.names == names
