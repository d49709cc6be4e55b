"""The columns of a formula equal formulaic's, and follow the table rules for missing values and unseen levels."""

import io

import formulaic
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from table_helpers import is_streamed, read_arrays, reload_encoding, to_dense_array

import torch_gd
from torch_gd.config.data import Columns, Data
from torch_gd.data.sparse import SparseMatrix
from torch_gd.errors import ConfigError, DataError, Notice
from torch_gd.tables.files import load_table
from torch_gd.tables.frames import encode_frame, encode_frame_features
from torch_gd.tables.loaded import ModelRequest

FUNCTIONS = {"sqrt": np.sqrt}
FORMULA = "log(price) ~ log(area) * C(zone) + bs(lat, df=5) + kind"


def make_houses(row_count=200):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"area": rng.lognormal(5, 0.4, row_count), "lat": rng.uniform(47, 48, row_count)})
    frame["zone"] = rng.choice([2, 10, 11], row_count, p=[0.5, 0.3, 0.2])
    frame["kind"] = rng.choice(["flat", "house"], row_count)
    signal = 0.8 * np.log(frame.area) + np.sin(5 * frame.lat) / 3 + 0.5 * (frame.zone == 10)
    return frame.assign(price=np.exp(signal + 0.1 * rng.normal(size=row_count)))


HOUSES = make_houses()


def encode_formula(frame, formula, all_levels=False, **columns):
    return encode_frame(frame, None, None, all_levels, Columns(**columns), request=ModelRequest(formula=formula))


@pytest.fixture(params=["dense", "sparse"])
def storage(request, set_limits):
    if request.param == "sparse":
        set_limits(max_dense_levels=0, max_dense_table_values=0)
    return request.param


@pytest.mark.parametrize("all_levels", [False, True])
@pytest.mark.parametrize(
    "right_side",
    [
        "log(area) * lat + I(-lat ** 2 / 3 + 1) + sqrt(area):exp(lat - 47) + {area % 7}",
        "C(zone) * kind + area:kind",
        "C(zone):kind",
        "0 + C(zone) + kind + zone",
        "kind / poly(area, 3)",
        "bs(lat, df=6):C(zone):poly(area, 2, raw=True) + kind",
        "bs(lat, knots=[47.2, 47.5], degree=2, include_intercept=True) + bs(log(area), 7, lower_bound=1)",
        "cr(lat, df=4) + cr(area, df=3, constraints='center'):kind",
        "bs(zone, df=7) + bs(lat, df=3, degree=0)",
        ". - lat",
    ],
)
def test_columns_match_formulaic_after_reload(storage, right_side, all_levels):
    formula = f"price ~ {right_side}"
    loaded = encode_formula(HOUSES, formula, all_levels)
    expected = formulaic.model_matrix(formula, HOUSES, context=FUNCTIONS, ensure_full_rank=not all_levels).rhs
    expected = pd.DataFrame(expected).drop(columns="Intercept", errors="ignore")
    encoding = reload_encoding(loaded)
    assert encoding == loaded.encoding
    assert encoding.names == list(expected.columns)
    assert_allclose(read_arrays(loaded)[0], expected, atol=1e-10)
    assert_allclose(to_dense_array(encode_frame_features(HOUSES[:3], encoding)[0]), expected[:3], atol=1e-10)


def test_many_levels_stay_sparse():
    frame = pd.DataFrame({"id": np.arange(6000) % 2000, "x": np.arange(6000.0), "y": 1.0})
    X = encode_formula(frame, "y ~ C(id) * x").dataset.in_memory_block.X
    assert isinstance(X, SparseMatrix)
    assert (X.shape, len(X.indices)) == ((6000, 3999), 2 * 5997)


def test_level_products_count_toward_term_limit():
    frame = pd.DataFrame({"a": np.arange(1001), "b": np.arange(1001), "y": 1.0})
    with pytest.raises(ConfigError, match=r"1,002,001 terms.*'C\(a\):C\(b\)'"):
        encode_formula(frame, "y ~ C(a):C(b)")


@pytest.mark.parametrize("spline", ["bs(lat, df=5)", "cr(lat, df=4)"])
def test_spline_is_constant_beyond_training_range(spline):
    encoding = encode_formula(HOUSES, f"price ~ {spline}").encoding
    X, _ = encode_frame_features({"lat": [46.5, HOUSES.lat.min(), 48.5, HOUSES.lat.max()]}, encoding)
    assert_allclose(X[[0, 2]], X[[1, 3]])


def test_missing_values_get_mean_indicator_and_level():
    frame = pd.DataFrame({"a": [1, np.nan, 7, 4], "g": ["p", "q", None, "p"], "y": [1, 2, 3, np.nan]})
    loaded = encode_formula(frame, "sqrt(y) ~ log(a) + g")
    assert loaded.encoding.names == ["log(a)", "g[T.q]", "g[T.(missing)]", "a (missing)"]
    X, y, _ = read_arrays(loaded)
    assert_allclose(X, [[0, 0, 0, 0], [np.log(4), 1, 0, 1], [np.log(7), 0, 1, 0]])
    assert_allclose(y, np.sqrt([1, 2, 3]))


def test_unseen_level_is_average_over_training_levels(storage):
    encoding = encode_formula(HOUSES, "price ~ C(zone) * area * kind").encoding
    rows = pd.DataFrame({"zone": [99, 2, 10, 11], "area": 150.0, "kind": "house"})
    X, notices = encode_frame_features(rows, encoding)
    frequencies = HOUSES.zone.value_counts(normalize=True).sort_index()
    assert_allclose(to_dense_array(X)[0], frequencies @ to_dense_array(X)[1:])
    assert "'99'" in notices[0]


def test_dropped_new_row_is_nan(storage):
    encoding = encode_formula(HOUSES, "price ~ C(zone):area", missing="drop").encoding
    X, _ = encode_frame_features({"zone": [10, 2], "area": [150, np.nan]}, encoding)
    assert to_dense_array(X)[0].tolist() == [0, 150, 0]
    assert np.isnan(to_dense_array(X)[1]).any()


def test_new_value_outside_domain_is_imputed_with_notice():
    encoding = encode_formula(HOUSES, "price ~ area + log(area)").encoding
    X, notices = encode_frame_features({"area": [100, 0]}, encoding)
    assert_allclose(X, [[area, np.log(area)] for area in (100, HOUSES.area.mean())])
    assert notices == ["Column 'area', row 2: '0' is outside the domain of 'log(area)'. Treated it as a missing value."]


def test_dot_follows_column_options_and_types():
    frame = HOUSES[:40].assign(name=[f"house {index}" for index in range(40)], copy=HOUSES.price, w=1.0)
    frame["sold on"] = pd.date_range("2024-01-20", periods=40)
    loaded = encode_formula(frame, "price ~ . + log(lat) - w", exclude=["lat", "kind"], dates=["month"])
    assert loaded.encoding.names == ["area", "zone", "sold on", "log(lat)", "month(sold on)[T.2]"]
    assert "'copy' is the target" in loaded.notices[0]
    assert "Left out 'name': identifier-like text." in loaded.notices


def test_quoted_names_and_vectors_are_supported():
    frame = {"floor area": [1.0, 2], "v": np.array([[1.0, 2], [3, 4]]), "sale price": [1, 2]}
    loaded = encode_formula(frame, "log(`sale price`) ~ I(2 * `floor area`):v")
    assert loaded.encoding.names == ["I(2 * `floor area`):v[0]", "I(2 * `floor area`):v[1]"]
    assert read_arrays(loaded)[0].tolist() == [[2, 4], [12, 16]]


@pytest.mark.parametrize(
    ("formula", "error_type", "expected_message"),
    [
        ("price ~ aera", DataError, "no column 'aera'. Did you mean 'area'"),
        ("price ~ . - Lat", DataError, "no column 'Lat'. Did you mean 'lat'"),
        ("price ~ log(zone - 2)", DataError, r"Column 'zone', row \d+: '2' is outside the domain of 'log\(zone - 2\)'"),
        ("log(lat) ~ log(kind)", DataError, "column 'kind' has categories"),
        ("price ~ poly(zone, 3)", DataError, "at least 4 distinct values"),
        ("price ~ bs(lat, df=2)", DataError, r"'bs\(lat, df=2\)'.*df"),
        ("price ~ bs(lat, knots=[50])", DataError, "within the range"),
        ("price ~ log(price)", ConfigError, "on its right side"),
        ("~ area", ConfigError, "no target"),
    ],
)
def test_formula_that_does_not_fit_table_raises(formula, error_type, expected_message):
    with pytest.raises(error_type, match=expected_message):
        torch_gd.fit(HOUSES, formula=formula)


def test_column_named_like_term_is_not_merged_with_it():
    frame = pd.DataFrame({"a": [1, np.nan], "a (missing)": [5, 6], "log(a)": [7, 8], "y": [1, 2]})
    assert read_arrays(encode_formula(frame, "y ~ a + `a (missing)`"))[0].tolist() == [[1, 5, 0], [1, 6, 1]]
    with pytest.raises(DataError, match="both an expression and a column"):
        encode_formula(frame, "y ~ . + log(a)")


def test_formula_without_intercept_fits_group_means():
    result = torch_gd.fit(HOUSES, formula="price ~ C(zone) - 1")
    means = HOUSES.groupby("zone").price.mean()
    assert result.coefficients == pytest.approx({f"C(zone)[{zone}]": mean for zone, mean in means.items()})


def test_invalid_target_raises():
    with pytest.raises(DataError, match=r"Column 'price', row 1: '0.0' is outside the domain of 'log\(price\)'"):
        torch_gd.fit(HOUSES.assign(price=np.arange(200.0)), formula=FORMULA)
    with pytest.raises(ConfigError, match=r"y or data\.target is another"):
        torch_gd.fit(HOUSES, "zone", formula="price ~ area")
    with pytest.raises(ConfigError, match="cannot be inside log"):
        torch_gd.fit(HOUSES, formula="log(zone) ~ area", loss="softmax")
    with pytest.raises(ConfigError, match="X has no names"):
        torch_gd.fit([1, 2], [1, 2], formula="y ~ x")


def test_streamed_table_matches_frame(tmp_path, set_limits, storage):
    set_limits(table_chunk_cells=64)
    frame = HOUSES.assign(lat=HOUSES.lat.mask(HOUSES.index % 17 == 0))
    frame.to_parquet(tmp_path / "t.parquet")
    streamed = load_table(Data(path=str(tmp_path / "t.parquet"), stream=True), request=ModelRequest(formula=FORMULA))
    assert is_streamed(streamed)
    for actual, expected in zip(
        read_arrays(streamed, 50, 150)[:2], read_arrays(encode_formula(frame, FORMULA)), strict=False
    ):
        assert_allclose(actual, expected[50:150], atol=1e-12)


@pytest.mark.parametrize(
    "options",
    [{}, {"l2": "cv"}, {"l1": 1e-3}, {"loss": "huber"}, {"method": "minibatch"}, {"engine": "autograd"}, {"degree": 2}],
)
def test_fit_equals_fit_on_term_columns(options):
    formula = "log(price) ~ log(area) * lat + sqrt(area)" if "degree" not in options else "log(price) ~ log(area)"
    X = formulaic.model_matrix(formula, HOUSES, context=FUNCTIONS).rhs.to_numpy()[:, 1:]
    expected = torch_gd.fit(X, np.log(HOUSES.price), **options).predict(X).exp()
    assert_allclose(torch_gd.fit(HOUSES, formula=formula, **options).predict(HOUSES), expected, rtol=1e-6)


def test_evaluate_transforms_explicit_targets():
    result = torch_gd.fit(HOUSES, formula="log(price) ~ log(area)")
    expected = np.sqrt(np.mean((result.predict(HOUSES).numpy() - HOUSES.price) ** 2))
    for X, y in [(HOUSES, None), (HOUSES[["area"]], HOUSES.price), (np.log(HOUSES.area.to_numpy()), HOUSES.price)]:
        assert result.evaluate(X, y)["rmse"] == pytest.approx(expected)


def test_right_side_alone_takes_y():
    expected = torch_gd.fit(HOUSES, formula="price ~ log(area)").coefficients
    assert torch_gd.fit(HOUSES[["area"]], HOUSES.price, formula="~ log(area)").coefficients == expected


def test_interval_is_wider_for_imputed_inputs(storage):
    result = torch_gd.fit(HOUSES, formula=FORMULA)
    rows = {"area": [150, np.nan, 150], "zone": [2, 2, 99], "lat": [47.5] * 3, "kind": ["flat"] * 3}
    with pytest.warns(Notice):
        lower, upper = result.predict_interval(rows)
        assert_allclose((lower * upper).sqrt(), result.predict(rows))
    widths = (upper / lower).log()
    assert (widths[1:] > 2 * widths[0]).all()


def test_commands_apply_formula_with_text_labels(cli):
    HOUSES.assign(size=np.where(HOUSES.price > 60, "=large", "small")).to_csv("t.csv", index=False)
    cli.run("fit", "t.csv", "--formula", "size ~ log(area) + C(zone)", "train.loss=logistic", "output.plots=false")
    output = pd.read_csv(io.StringIO(cli("predict", "run", "t.csv").out))
    probabilities = torch_gd.load("run").predict_proba(HOUSES).numpy()
    assert_allclose(output[["probability =large", "probability small"]], probabilities)
    assert output.prediction.tolist() == np.array(["'=large", "small"])[probabilities.argmax(1)].tolist()
    assert f"{np.mean(output.prediction == output['size']):.8g}" in cli("evaluate", "run", "t.csv").out


@pytest.mark.parametrize(
    "name", ["x", "class", "lat 1", "owner's", "\N{MICRO SIGN}g", "Water  (kg) ", "Sepal.Length", "a ~ b"]
)
def test_quoted_name_inside_function_selects_its_column(name):
    frame = HOUSES.rename(columns={"lat": name, "area": "lat 10"})
    result = torch_gd.fit(frame, formula=f"price ~ I(log(`lat 10`) * exp(`{name}` - 47)) + {{`{name}` % 0.5}}")
    X = np.c_[np.ones(len(frame)), np.log(HOUSES.area) * np.exp(HOUSES.lat - 47), HOUSES.lat % 0.5]
    assert_allclose(result.predict(frame), X @ np.linalg.lstsq(X, HOUSES.price)[0])
    assert result.names[2] == f"`{' '.join(name.split())}` % 0.5"


@pytest.mark.parametrize("dtype", ["bool", "boolean", "bool[pyarrow]"])
def test_boolean_levels_have_formulaic_names(dtype):
    frame = HOUSES.assign(large=(HOUSES.area > 150).astype(dtype))
    result = torch_gd.fit(frame, formula="price ~ C(large)")
    assert result.names == ["intercept", "C(large)[T.True]"]
    assert_allclose(result.predict(frame), frame.groupby("large").price.transform("mean"))


def test_unknown_column_error_suggests_separator(tmp_path):
    (tmp_path / "cars.txt").write_text("18.0  8\tford\n15.0  6\tbuick\n16.0  4\tfiat\n")
    with pytest.raises(DataError, match=r"no column 'column 3'.*data\.separator"):
        load_table(Data(path=str(tmp_path / "cars.txt")), request=ModelRequest(formula="`column 3` ~ ."))
