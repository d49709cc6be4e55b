"""Table inputs that can silently give wrong values: dates, footers, category codes and sentinels."""

from dataclasses import replace
from datetime import date, datetime

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from table_helpers import read_arrays, reload_encoding

import torch_gd
from torch_gd.config.data import Columns, Data
from torch_gd.tables.encoding import Encoding
from torch_gd.tables.files import load_table
from torch_gd.tables.frames import encode_frame, encode_frame_features
from torch_gd.tables.migration import FORMAT_1_RULES
from torch_gd.tables.text_column import TextColumn

pd = pytest.importorskip("pandas")


@pytest.fixture
def load_csv(tmp_path):
    def load_text(text, encoding=None, **options):
        (tmp_path / "data.csv").write_text(text)
        return load_table(Data(path=str(tmp_path / "data.csv"), target="y", **options), encoding)

    return load_text


def parametrize_cases(names, cases):
    """Parametrize a test with the values of the dict `cases`, and use its keys as IDs."""
    return pytest.mark.parametrize(names, list(cases.values()), ids=list(cases))


def get_features(loaded):
    return read_arrays(loaded)[0]


def encode_column(values, **options):
    return encode_frame(pd.DataFrame({"x": values}), np.ones(len(values)), columns=Columns(**options))


def count_days(dates):
    return [(day - date(1970, 1, 1)).days for day in dates]


YEAR_RANGES = [(1950, 1999), (1950, 1968), (1925, 2010), (1905, 1960), (1995, 2070), (2020, 2035), (1969, 1975)]


@pytest.mark.parametrize("date_format", ["%d/%m/%y", "%m-%d-%y 00:00", "%d-%b-%y", "%a, %B %d, %y"])
@pytest.mark.parametrize(("first_year", "last_year"), YEAR_RANGES)
def test_two_digit_years_get_shortest_span(date_format, first_year, last_year):
    dates = [date(year, 3, 25) for year in range(first_year, last_year + 1)]
    loaded = encode_column([day.strftime(date_format) for day in dates])
    assert_array_equal(get_features(loaded)[:, 0], count_days(dates))
    new_dates = [date(first_year - 5, 1, 20), date(last_year + 5, 1, 20)]
    X, _ = encode_frame_features({"x": [day.strftime(date_format) for day in new_dates]}, reload_encoding(loaded))
    assert_array_equal(X[:, 0], count_days(new_dates))


@parametrize_cases(
    ("cells", "expected"),
    {
        "four_digit_years": (["25/03/1921", "25/03/22", "25/03/30"], date(1930, 3, 25)),
        "leap_day_2000": (["29/02/00", "25/03/30", "25/03/55"], date(2055, 3, 25)),
        "year_9999": (["31/12/9999", "25/03/50", "25/03/60"], date(1960, 3, 25)),
    },
)
def test_century_is_consistent_with_other_cells(cells, expected):
    assert get_features(encode_column(cells))[-1, 0] == count_days([expected])[0]


@pytest.mark.parametrize("dtype", ["str", "datetime64[s]"])
def test_four_digit_training_years_set_century_of_new_data(dtype):
    loaded = encode_column(pd.Series(["1940-01-01", "1950-01-01", "1960-01-01"]).astype(dtype))
    assert (
        encode_frame_features({"x": "25/03/55"}, reload_encoding(loaded))[0][0, 0] == count_days([date(1955, 3, 25)])[0]
    )


def test_stored_encoding_without_century_keeps_posix_years_and_year_9999():
    stored = encode_column(["25/03/50", "25/03/60", "25/03/70"]).encoding.to_json()
    stored["dates"] = {"x": {"column": "x", "part": "trend", "day_first": True}}
    X, _ = encode_frame_features({"x": ["25/03/68", "25/03/69", "31/12/9999"]}, Encoding.from_json(stored))
    assert_array_equal(X[:, 0], count_days([date(2068, 3, 25), date(1969, 3, 25), date.max]))


def test_cli_predicts_with_stored_century(cli, tmp_path):
    rows = "".join(f"25/03/{year},{120 - year}\n" for year in range(50, 100))
    (tmp_path / "train.csv").write_text("born,age\n" + rows + "31/12/9999,45\n")
    (tmp_path / "new.csv").write_text("born,id\n25/03/55,1\n25/03/03,2\n31/12/9999,3\n")
    cli.run("fit", "train.csv", "--target", "age", "output.plots=false", "output.tensorboard=false")
    assert "two-digit years in 'born' as 1925 to 2024" in cli.err
    predictions = cli("predict", "run", "new.csv", "--only").out.split()[1:]
    assert_allclose(list(map(float, predictions)), [65, 17, 45], atol=0.01)


DATETIMES = [datetime(9999, 12, 31, 23, 59, 59), datetime(1970, 1, 21), datetime(1970, 1, 23), datetime(1970, 1, 25)]
IMPUTED_DAYS = [[22, 1], [20, 0], [22, 0], [24, 0]]


@pytest.mark.parametrize(
    "date_format", ["%Y-%m-%d", "%Y-%m-%dT%H:%M:%SZ", "%Y%m%d", "%d.%m.%Y", "%m/%d/%Y %H:%M", "%b %d, %Y"]
)
def test_year_9999_is_missing_in_text(load_csv, date_format):
    text = "x,y\n" + "".join(f'"{value.strftime(date_format)}",1\n' for value in DATETIMES)
    assert_array_equal(get_features(load_csv(text)), IMPUTED_DAYS)


@pytest.mark.parametrize("placeholder", ["9999-01-01", "9999-99-99", "12/31/9999", "99991231", "12/9999"])
def test_year_9999_is_missing_in_new_data(placeholder):
    encoding = reload_encoding(encode_column(["21/01/1970", "23/01/1970", "25/01/1970"]))
    assert encode_frame_features({"x": placeholder}, encoding)[0].tolist() == [[22]]


@pytest.mark.parametrize("container", ["arrow", "pandas", "parquet", "int96"])
@parametrize_cases(
    "arrow_type", {"date": pa.date32(), "timestamp": pa.timestamp("us"), "utc": pa.timestamp("us", "UTC")}
)
def test_year_9999_is_missing_in_typed_columns(tmp_path, container, arrow_type):
    table = pa.table({"x": pa.array(DATETIMES).cast(arrow_type), "y": [1.0] * 4})
    if container in ("arrow", "pandas"):
        loaded = encode_frame(table if container == "arrow" else table.to_pandas(), "y")
    else:
        pq.write_table(table, tmp_path / "data.parquet", use_deprecated_int96_timestamps=container == "int96")
        loaded = load_table(Data(path=str(tmp_path / "data.parquet"), target="y"))
    assert_array_equal(get_features(loaded), IMPUTED_DAYS)


def test_year_9999_is_missing_after_time_zone_shift():
    table = pa.table({"x": pa.array(DATETIMES).cast(pa.timestamp("us", "Asia/Tokyo")), "y": [1.0] * 4})
    assert_allclose(get_features(encode_frame(table, "y")), IMPUTED_DAYS)


def test_year_9999_is_missing_in_workbook(tmp_path):
    pytest.importorskip("openpyxl")
    pd.DataFrame({"x": DATETIMES, "y": 1}).to_excel(tmp_path / "data.xlsx", index=False)
    assert_array_equal(get_features(load_table(Data(path=str(tmp_path / "data.xlsx"), target="y"))), IMPUTED_DAYS)


def test_year_9999_has_no_month():
    assert encode_column(DATETIMES, dates=["month"]).encoding.levels == {"month(x)": ("1", "")}


def test_numbers_that_start_with_9999_are_not_dates():
    assert not encode_column([99990101, 99990102, 99990103, 99990104]).encoding.dates


GRADES = "grade,x,y\ngood,1,10\nfair,2,20\ngood,4,35\nfair,10,50\n"


@parametrize_cases(
    ("last_rows", "expected_targets"),
    {
        "data_average": ("average,7,11", [11]),
        "data_with_one_mean": ("average,4.25,11", [11]),
        "data_total": ("Total,7,11", [11]),
        "data_median": ("median,4.25,28.75", [28.75]),
        "data_near_mean": ("mean,4.00,29.00", [29]),
        "data_minimum_and_maximum": ("minimum,3,12\nmaximum,5,13", [12, 13]),
        "data_before_remark": ("average,7,11\n\nSource: survey", [11]),
        "data_before_statistics": ("average,8,10\nTotal,25,125\nMean,5,25", [10]),
        "data_after_statistic": ("Mean,4.25,28.75\nmaximum,5,13", [13]),
        "mean": ("Average,4.25,28.75", []),
        "rounded_mean": ("Avg:,4.3,29", []),
        "mean_of_one_column": ("Mean,,2.9e1", []),
        "all_statistics": ("Sum,17,115\nMean,4.25,28.75\nMedian,3,27.5\nMinimum,1,10\nMaximum,10,50", []),
        "total_with_one_mean": ("Total,4.25,115\nAverage,4.25,28.75", []),
        "mean_after_subtotal": ("Subtotal,17,115\ngood,3,5\nfair,4,6\nSubtotal,7,11\nMean,4,21", [5, 6]),
    },
)
def test_footer_requires_matching_statistic(load_csv, last_rows, expected_targets):
    loaded = load_csv(GRADES + last_rows + "\n")
    assert read_arrays(loaded)[1].tolist() == [10, 20, 35, 50, *expected_targets]


@pytest.mark.parametrize(("last_row", "expected_count"), [("Mean;23%;1.200,3 €", 3), ("Mean;30%;1.200,3 €", 4)])
def test_footer_is_verified_in_formatted_numbers(load_csv, last_row, expected_count):
    text = f"name;x;y\na;10%;1.100,5 €\na;20%;1.200,0 €\nb;40%;1.300,5 €\n{last_row}\n"
    assert load_csv(text).dataset.n_samples == expected_count


def test_format_1_run_keeps_its_footer_rule(load_csv):
    encoding = replace(load_csv(GRADES).encoding, rules=FORMAT_1_RULES)
    assert load_csv(GRADES + "average,7,11\n", encoding).dataset.n_samples == 4


CODES = {
    "padded": ["02134", "00000", "10001"],
    "unpadded": ["2134", "0", "10001"],
    "integer": [2134, 0, 10001],
    "float": [2134.0, 0.0, 10001.0],
    "float_category": pd.Categorical([2134.0, 0.0, 10001.0]),
}


@pytest.mark.parametrize("new_form", CODES)
@pytest.mark.parametrize("training_form", CODES)
def test_codes_match_with_or_without_leading_zeros(training_form, new_form):
    loaded = encode_column(CODES[training_form], categorical=["x"])
    X, messages = encode_frame_features(pd.DataFrame({"x": CODES[new_form]}), reload_encoding(loaded))
    assert_array_equal(X, get_features(loaded))
    assert messages == []


def test_codes_that_differ_only_in_padding_stay_distinct():
    encoding = encode_column(["01", "1", "07A", "2"], categorical=["x"], levels="all").encoding
    X, _ = encode_frame_features({"x": ["01", "1", 1.0, "001", "7A"]}, encoding)
    assert encoding.levels["x"] == ("01", "07A", "1", "2")
    assert X.tolist() == [[1, 0, 0, 0], [0, 0, 1, 0], [0, 0, 1, 0], [0.25] * 4, [0.25] * 4]


UNIFORM = np.random.default_rng(0).random(400)
NORMAL = np.random.default_rng(1).normal(size=400)
EVERY_TENTH = np.arange(400) % 10 == 0


@parametrize_cases(
    ("values", "sentinel"),
    {
        "small_range": (1 + 9 * UNIFORM, -200),
        "large_positive_range": (1500 * UNIFORM, -200),
        "skewed_counts": (np.exp(4 + 2 * NORMAL).round(), -200),
        "both_signs": (20 * NORMAL, -200),
        "binary": (UNIFORM.round(), -200),
        "age": ((18 + 60 * UNIFORM).astype(int), -1),
        "rating": ((1 + 5 * UNIFORM).astype(np.uint8), 99),
        "float32": (NORMAL.astype(np.float32), -99.9),
        "with_nan": (np.where(UNIFORM < 0.2, np.nan, NORMAL), 9999),
        "positive": (100 * UNIFORM, 500),
        "fill_value": (NORMAL, 1e30),
    },
)
def test_sentinel_is_reported_until_declared(values, sentinel):
    values = np.where(EVERY_TENTH, sentinel, values)
    [message] = encode_column(values).notices[:1]
    assert f"data.missing_values=[{sentinel}]" in message
    loaded = encode_column(values, missing_values=[sentinel])
    assert "missing_values" not in " ".join(loaded.notices)
    assert get_features(loaded)[EVERY_TENTH, 1].all()


ZERO_INFLATED = np.where(UNIFORM < 0.7, 0, 1000 + 50 * NORMAL)


@parametrize_cases(
    "values",
    {
        "zero_inflated": ZERO_INFLATED,
        "standardized_zero_inflated": (ZERO_INFLATED - ZERO_INFLATED.mean()) / ZERO_INFLATED.std(),
        "capped": np.minimum(np.exp(3 + NORMAL), 99),
        "clipped": np.clip(150 * NORMAL, -200, 200),
        "binary": UNIFORM.round(),
        "signs": np.sign(NORMAL),
        "two_values": np.where(EVERY_TENTH, -200, 5),
        "constant": np.full(400, -200),
        "ordinal": (8 * UNIFORM).astype(int) - 1,
        "powers_of_two": 2 ** (12 * UNIFORM).astype(int),
        "powers_of_ten": 10 ** (6 * UNIFORM).astype(int),
        "clipped_sparse_tail": np.r_[-5, -5, 4, 9, 14, np.linspace(20, 40, 50)],
        "heavy_tail": np.exp(2 * NORMAL).round(),
        "single_outlier": np.r_[NORMAL, -200],
    },
)
def test_ordinary_column_has_no_sentinel(values):
    assert encode_column(values).notices == []


def test_sentinels_at_both_extremes_are_reported():
    messages = encode_column(np.r_[NORMAL, -999, -999, 9999, 9999]).notices
    assert [message.split()[2] for message in messages] == ["-999", "9999"]


def test_fit_warns_once_for_sentinel_in_features_and_target():
    frame = pd.DataFrame({"a": UNIFORM, "b": NORMAL, "y": UNIFORM + NORMAL})
    with pytest.warns(torch_gd.Notice, match="-200 .*'a', 'b', 'y'.*missing_values") as records:
        torch_gd.fit(frame.mask(np.random.default_rng(2).random(frame.shape) < 0.15, -200), "y")
    assert len(records) == 1


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("suffix", ["npy", "parquet"])
def test_sentinel_is_reported_in_last_rows_of_large_file(tmp_path, set_limits, suffix, stream):
    set_limits(table_chunk_cells=2**14)
    values = np.random.default_rng(0).normal(size=(60_000, 2))
    values[-100:, 0] = -200
    np.save(tmp_path / "data.npy", values)
    pq.write_table(pa.table({"x": values[:, 0], "y": values[:, 1]}), tmp_path / "data.parquet")
    [message] = load_table(Data(path=str(tmp_path / f"data.{suffix}"), target=2, stream=stream)).notices
    assert "data.missing_values=[-200]" in message


@pytest.mark.parametrize("chunked", [False, True])
def test_emptying_cells_preserves_rest_of_sliced_array(chunked):
    array = pa.array(["header", "1", "-200", "333", "4444"])
    text = TextColumn(pa.chunked_array([array[1:3], array[3:]]) if chunked else array[1:])
    assert text.clear_rows(np.array([False, True, False, False])).array.to_pylist() == ["1", None, "333", "4444"]


def test_missing_values_preserves_other_cells(load_csv):
    loaded = load_csv("x,kind,y\n10,a,1\n-200,b,2\n30,unknown,3\n50,b,4\n", missing_values=[-200, "unknown"])
    assert get_features(loaded).tolist() == [[10, 0, 0, 0], [30, 1, 1, 0], [30, 0, 0, 1], [50, 0, 1, 0]]
