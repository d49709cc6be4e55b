"""With a transformed target in a formula, predictions, intervals and metrics are in the original units."""

import pickle

import numpy as np
import pytest
import statsmodels.api as sm
from helpers.sample_data import make_house_frame
from numpy.testing import assert_allclose
from sklearn import metrics

import torch_gd

FRAME = make_house_frame()
DESIGN = sm.add_constant(FRAME[["area", "age"]].to_numpy())
TRANSFORMS = {"log": (np.log, np.exp), "log1p": (np.log1p, np.expm1), "sqrt": (np.sqrt, np.square)}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_outputs_are_in_original_units(name, tmp_path):
    transform, inverse = TRANSFORMS[name]
    reference = sm.OLS(transform(FRAME.price.to_numpy()), DESIGN).fit()
    prediction = inverse(reference.fittedvalues)
    mse, r2 = metrics.mean_squared_error(FRAME.price, prediction), metrics.r2_score(FRAME.price, prediction)
    mae = metrics.mean_absolute_error(FRAME.price, prediction)
    expected = pytest.approx({"rows": 80, "rmse": mse**0.5, "mae": mae, "r2": r2, "loss": reference.ssr / 80})
    result = torch_gd.fit(FRAME, formula=f"{name}(price) ~ area + age", validation_data=(FRAME, "price"))
    result.save(tmp_path / "model")
    for model in (result, torch_gd.load(tmp_path / "model"), pickle.loads(pickle.dumps(result))):
        assert_allclose(model.predict(FRAME), prediction)
        assert_allclose(
            np.array(model.predict_interval(FRAME)).T, inverse(reference.get_prediction().conf_int(obs=True))
        )
        assert model.evaluate(FRAME) == expected
        assert model.evaluate(FRAME.drop(columns="price"), FRAME.price) == expected
        assert_allclose(model.std_errors, reference.bse)
    assert result.validation_scores == expected
    scores = {name: values[0] for name, values in result.training_scores.items()}
    assert scores == pytest.approx({"mse": mse, "r2": r2, "transformed_r2": reference.rsquared})


def test_conformal_interval_of_log_target_is_multiplicative():
    result = torch_gd.fit(FRAME, formula="log(price) ~ area + age", l2=0.01, validation_data=(FRAME[:39], "price"))
    prediction = result.predict(FRAME).numpy()
    factor = np.exp(np.sort(abs(np.log(FRAME.price / prediction))[:39])[37])
    assert_allclose(np.array(result.predict_interval(FRAME)), [prediction / factor, prediction * factor])


@pytest.mark.filterwarnings("ignore::torch_gd.Notice")
def test_negative_square_root_predicts_zero():
    result, new_row = torch_gd.fit(FRAME, formula="sqrt(price) ~ area"), {"area": -1e4}
    assert [values.item() for values in (result.predict(new_row), *result.predict_interval(new_row))] == [0, 0, 0]
