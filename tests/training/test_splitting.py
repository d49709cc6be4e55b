"""The validation split and the cross-validation folds: blocks, groups, time order, classes and splitters."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import GroupKFold, KFold, ShuffleSplit, StratifiedKFold, TimeSeriesSplit

import torch_gd
from torch_gd.data.dataset import Block, Dataset
from torch_gd.data.matrix import DenseMatrix
from torch_gd.training.cross_validation.folds import convert_splits, create_folds
from torch_gd.training.splitting import SplitKeys, split_dataset

ROW_COUNT = 60
RNG = np.random.default_rng(0)
X = RNG.normal(size=(ROW_COUNT, 3))
Y = X.sum(1) + RNG.normal(size=ROW_COUNT)
GROUPS = RNG.integers(12, size=ROW_COUNT) * 1000 - 5
TIMES = RNG.permutation(ROW_COUNT)
LABELS = RNG.permutation(np.repeat([0, 1, 2], [45, 10, 5]))


def make_dataset(y=Y, is_streamed=False):
    """Return a dataset whose only feature is the row index."""
    row_indices = torch.arange(len(y), dtype=torch.float64)[:, None]
    dataset = Dataset.from_block(Block(DenseMatrix(row_indices), torch.tensor(y, dtype=torch.float64)[:, None]))
    return replace(dataset, in_memory_block=None) if is_streamed else dataset


def get_validation_split(keys, fraction, y=Y, seed=0, is_streamed=False):
    datasets = split_dataset(make_dataset(y, is_streamed), keys, fraction, seed)[:2]
    return [dataset.read_rows(0, dataset.n_samples).X.to_dense()[:, 0].long().numpy() for dataset in datasets]


def get_splits(folds, row_count=ROW_COUNT):
    partitions = folds.get_partitions(0, row_count)
    return [
        [np.repeat(np.arange(row_count), counts[partitions]) for counts in pair]
        for pair in zip(folds.training, folds.validation, strict=True)
    ]


def assert_splits_equal(actual, expected):
    for actual_split, expected_split in zip(actual, expected, strict=True):
        for actual_indices, expected_indices in zip(actual_split, expected_split, strict=True):
            assert_array_equal(actual_indices, np.sort(expected_indices))


@pytest.mark.parametrize(("row_count", "fold_count"), [(60, 5), (12, 2), (7, 3), (5, 5), (103, 4)])
def test_default_folds_take_contiguous_blocks_in_turn(row_count, fold_count):
    blocks = np.array_split(np.arange(row_count), 4 * fold_count)
    expected = [np.concatenate(blocks[fold::fold_count]) for fold in range(fold_count)]
    splits = get_splits(create_folds(make_dataset(np.zeros(row_count)), SplitKeys(), fold_count), row_count)
    assert_splits_equal(splits, [(np.setdiff1d(range(row_count), indices), indices) for indices in expected])


def test_grouped_folds_validate_each_group_once():
    splits = get_splits(create_folds(make_dataset(), SplitKeys(GROUPS), 4))
    assert_array_equal(np.sort(np.concatenate([validation for _, validation in splits])), range(ROW_COUNT))
    for training, validation in splits:
        assert not set(GROUPS[training]) & set(GROUPS[validation])
        assert len(set(GROUPS[validation])) == 3


def test_ordered_folds_match_time_series_split():
    order = TIMES.argsort()
    expected = [(order[training], order[validation]) for training, validation in TimeSeriesSplit(6).split(X)]
    keys = SplitKeys(order_keys=TIMES)
    assert_splits_equal(get_splits(create_folds(make_dataset(), keys, 6)), expected)
    assert_splits_equal(get_splits(convert_splits(make_dataset(), keys, TimeSeriesSplit(6))), expected)


@pytest.mark.parametrize("groups", [None, TIMES // 10])
def test_ordered_splits_keep_equal_times_and_groups_together(groups):
    times = np.maximum(TIMES, 30) // 5 if groups is None else TIMES  # the first time has more than half of the rows
    keys, units = SplitKeys(groups, times), times if groups is None else groups
    for training, validation in [*get_splits(create_folds(make_dataset(), keys, 4)), get_validation_split(keys, 0.2)]:
        assert units[training].max() < units[validation].min()


def test_groups_that_overlap_in_time_give_notice():
    with pytest.warns(torch_gd.Notice, match="overlap in order_by"):
        training, validation = get_validation_split(SplitKeys(GROUPS, TIMES), 0.3)
    assert not set(GROUPS[training]) & set(GROUPS[validation])


@pytest.mark.parametrize("is_streamed", [False, True])
def test_classifier_splits_are_stratified(is_streamed):
    keys = SplitKeys(n_classes=3)
    _, validation = get_validation_split(keys, 0.2, LABELS, is_streamed=is_streamed)
    for indices in [validation, *(v for _, v in get_splits(create_folds(make_dataset(LABELS, is_streamed), keys, 5)))]:
        assert np.bincount(LABELS[indices]).tolist() == [9, 2, 1]


def test_class_with_one_row_is_never_held_out():
    labels, keys = np.r_[LABELS[1:], 3], SplitKeys(n_classes=4)
    splits = [*get_splits(create_folds(make_dataset(labels), keys, 3)), get_validation_split(keys, 0.9, labels)]
    for training, _ in splits:
        assert set(labels[training]) == {0, 1, 2, 3}


def test_grouped_classifier_splits_spread_rare_class():
    groups = np.arange(ROW_COUNT) // 3
    labels, keys = np.isin(np.arange(ROW_COUNT), [0, 12, 24, 36]), SplitKeys(groups, n_classes=2)
    splits = [*get_splits(create_folds(make_dataset(labels), keys, 4)), get_validation_split(keys, 0.25, labels)]
    assert [labels[validation].sum() for _, validation in splits] == [1] * 5


def test_grouped_validation_split_depends_on_seed():
    splits = [get_validation_split(SplitKeys(GROUPS), 0.3, seed=seed) for seed in (0, 1)]
    assert set(splits[0][1]) != set(splits[1][1])
    for training, validation in splits:
        assert not set(GROUPS[training]) & set(GROUPS[validation])
        assert abs(len(validation) - 18) <= np.unique(GROUPS, return_counts=True)[1].max() / 2


@pytest.mark.filterwarnings("ignore::torch_gd.Notice")
def test_streamed_validation_split_matches_in_memory_split(cli, small_io_blocks):
    frame = pd.DataFrame(X).add_prefix("x").assign(y=Y)
    frame.loc[::7, "x1"] = None
    frame.to_parquet("table.parquet")
    expected = torch_gd.fit(frame, "y", validation_fraction=0.3, l2="cv")
    argv = ("fit", "table.parquet", "--target", "y", "train.validation_fraction=0.3", "train.l2=cv", "data.stream=true")
    report = cli.run(*argv, "output.plots=false")
    assert_allclose(report["theta"], expected.theta, rtol=1e-9)
    assert report["validation_loss"] == pytest.approx(expected.validation_loss)


@pytest.mark.parametrize(
    "splitter", [GroupKFold(3), StratifiedKFold(4), ShuffleSplit(5, test_size=0.3, random_state=0)], ids=repr
)
@pytest.mark.filterwarnings("ignore:The groups parameter is ignored")
def test_splitter_receives_targets_and_groups(splitter):
    folds = convert_splits(make_dataset(LABELS), SplitKeys(GROUPS), splitter)
    assert_splits_equal(get_splits(folds), splitter.split(X, LABELS, GROUPS))


def test_index_lists_accept_repeats_and_masks():
    folds = convert_splits(make_dataset(), SplitKeys(), [([3, 1, 1, 59], np.arange(ROW_COUNT) // 2 == 2)])
    assert_splits_equal(get_splits(folds), [([1, 1, 3, 59], [4, 5])])


def test_index_lists_count_rows_before_validation_split():
    splits = list(KFold(3).split(X))
    actual = torch_gd.fit(X, Y, l2="cv", folds=splits, validation_fraction=0.25, order_by=np.arange(ROW_COUNT))
    expected = torch_gd.fit(X[:45], Y[:45], l2="cv", folds=[[part[part < 45] for part in split] for split in splits])
    assert_allclose(actual.path.validation_loss, expected.path.validation_loss)


@pytest.mark.parametrize("argument", ["groups", "order_by"])
def test_unused_row_argument_gives_notice(argument):
    with pytest.warns(torch_gd.Notice, match=f"{argument} is not used"):
        torch_gd.fit(X, Y, **{argument: GROUPS})


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ({"groups": np.arange(ROW_COUNT) % 4}, "folds is 5, but groups has only 4"),
        ({"groups": np.zeros(ROW_COUNT), "validation_fraction": 0.2}, "groups has 1 distinct value"),
        ({"order_by": np.arange(ROW_COUNT) % 5}, "5 distinct time.*needs at least 6"),
        ({"folds": [([0, 1], [60])]}, "validation indices in split 0.*index 60.*0 to 59"),
        ({"folds": [([0], [1]), ([-1], [2])]}, "train indices in split 1.*index -1"),
        ({"folds": [([0.5], [1])]}, "non-empty list of integers"),
        ({"folds": [([0], [])]}, "non-empty list of integers"),
        ({"folds": [0, 1, 2]}, "not a pair"),
        ({"folds": GroupKFold(3)}, "cannot split.*groups"),
        ({"folds": [([0, 1], [2])], "sample_weight": np.arange(ROW_COUNT) > 1}, "no training row"),
        ({"folds": [([2, 3], [0])], "sample_weight": np.arange(ROW_COUNT) > 1}, "has a validation row"),
        ({"l1": [0.1, 0.2]}, "l1 has 2 values, but y has 1 target"),
    ],
)
def test_invalid_split_raises_error(arguments, expected_message):
    with pytest.raises((torch_gd.ConfigError, torch_gd.DataError), match=expected_message):
        torch_gd.fit(X, Y, l2="cv", **arguments)
