"""A formula is parsed as data: only the allowed functions pass, and its expansion is bounded."""

import json

import formulaic
import numpy as np
import pandas as pd
import pytest

import torch_gd
from torch_gd.config.formula import parse_formula

FRAME = pd.DataFrame({"a": np.arange(1.0, 13), "b": np.arange(12.0) % 5, "y": np.arange(12.0) ** 2 % 7 + 1})


def join_columns(count, operator="+"):
    return operator.join(f"x{index}" for index in range(count))


@pytest.mark.parametrize(
    ("formula", "expected_message"),
    [
        ("y ~ I(print(1) + a)", "function 'print' is unknown"),
        ("y ~ a - tanh(b)", "function 'tanh' is unknown"),
        ("print(y) ~ a", "function 'print' is unknown"),
        ("y ~ {len(str(a)).real}", "function 'str' is unknown"),
        ("y ~ bs(a, df=len(b))", "function 'len' is unknown"),
        ("y ~ np.log(a)", "attribute 'log'.*without a prefix"),
        ("y ~ I(a.size)", "may contain only.*backticks"),
        ("y ~ I(a[0])", "may contain only"),
        ("y ~ I([x for x in a])", "may contain only"),
        ("y ~ I(lambda: a)", "may contain only"),
        ("y ~ I(a * 'text')", "may contain only"),
        ("y ~ I(a ^ 2)", "may contain only"),
        ("y ~ log(a, b)", "takes one argument"),
        ("y ~ log(bs(a, df=4))", "bs must be the outermost"),
        ("y ~ I(2)", "uses no column"),
        ("y ~ C(a + 1)", "must be a column"),
        ("y ~ bs(a, df=b)", "df must be"),
        ("y ~ bs(a, df=2000000)", "terms from 1 to 1,000"),
        ("y ~ bs(a, df=4, extrapolation='raise')", "arguments of bs"),
        ("y ~ I(" + "+".join(["a"] * 250) + ")", "more than 400|cannot be parsed"),
        ("exp(y) ~ a", "target 'exp"),
        ("log(y + 1) ~ a", "target 'log"),
        ("log(y) + b ~ a", "different functions"),
        ("y ~ 1", "no term"),
        ("y ~ 2:a", "number in the term"),
        ("y ~ a ** b", "positive integer"),
        ("y ~ a | b", "cannot be parsed"),
        ("y ~ (a", "cannot be parsed"),
        ("y ~ log(a b)", "cannot be parsed"),
        ("", "no term"),
        (f"y ~ ({join_columns(30)}) ** 9", "more than 1,000,000 terms"),
        (f"y ~ {join_columns(25, '*')}", "more than 1,000,000 terms"),
    ],
    ids=lambda value: value[:40],
)
def test_invalid_formula_raises_config_error(formula, expected_message):
    with pytest.raises(torch_gd.ConfigError, match=expected_message):
        torch_gd.fit(FRAME, formula=formula)


@pytest.mark.parametrize("right_side", ["(a + b + c + d) ** 3", "(a + b:c) ^ 2 - a", "a / b + 0", "c * (a + b) - 1"])
def test_terms_match_formulaic(right_side):
    parsed = parse_formula(f"y ~ {right_side}")
    actual = ["1"] * parsed.has_intercept + [":".join(factor.name for factor in term) for term in parsed.terms]
    assert actual == list(map(str, formulaic.Formula(right_side)))


def test_large_exponent_expands_only_distinct_products():
    assert len(parse_formula(f"y ~ ({join_columns(10)}) ** 999999999").terms) == 2**10 - 1


def test_dot_counts_toward_term_limit():
    with pytest.raises(torch_gd.ConfigError, match="more than 1,000,000 terms"):
        parse_formula("y ~ .**2", tuple(map(str, range(1500))))


def test_constant_power_overflows_without_big_integers():
    with pytest.raises(torch_gd.DataError, match="not finite"):
        torch_gd.fit(FRAME, formula="y ~ I(a * 9 ** 9 ** 9 ** 9)")


@pytest.mark.parametrize(
    ("edit", "expected_message"),
    [
        (lambda formula: formula["factors"][0].update(name="I(print(1) + a)"), "print"),
        (lambda formula: formula.update(text="y ~ I(print(1) + a)"), "print"),
        (lambda formula: formula["factors"][0].update(name="log(c)"), "damaged"),
        (lambda formula: formula["factors"][1]["state"].pop("knots"), "damaged"),
        (lambda formula: formula["factors"][1]["state"]["knots"].pop(), "damaged"),
        (lambda formula: formula["term_factors"].append([[9, False]]), "damaged"),
    ],
)
def test_load_rejects_edited_formula(tmp_path, capsys, edit, expected_message):
    torch_gd.fit(FRAME, formula="y ~ log(a) + bs(b, df=3)").save(tmp_path / "model")
    path = tmp_path / "model" / "model.json"
    description = json.loads(path.read_text())
    edit(description["encoding"]["formula"])
    path.write_text(json.dumps(description))
    with pytest.raises(torch_gd.RunError, match=expected_message):
        torch_gd.load(tmp_path / "model")
    assert capsys.readouterr().out == ""
