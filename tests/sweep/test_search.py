"""A threshold search finds the threshold of the full grid from a few of its runs."""

import numpy as np
import pytest
from helpers import assert_same_table, make_classifier, run_sweep
from hypothesis import given, settings
from hypothesis import strategies as st
from joblib import parallel_config
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.datasets import load_digits
from sklearn.linear_model import RidgeClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier

from skdd import ThresholdSearch, locate_threshold
from skdd._training.run import Run
from skdd.analysis import interpolation_threshold
from skdd.sweep._workers import Workers

X = np.arange(200)[:, None]
Y = X[:, 0] % 2


class StepErrorClassifier(ClassifierMixin, BaseEstimator):
    """Its error is 20% while `size` < `threshold` + `seed_offset` * `random_state`, and 0 from there on.

    The two errors are swapped at the sizes in `outliers`, and `fit` raises at `failing_sizes`.
    """

    def __init__(self, size=0, threshold=0, seed_offset=0, outliers=(), failing_sizes=(), sign=1, random_state=None):
        self.size, self.threshold, self.seed_offset = size, threshold, seed_offset
        self.outliers, self.failing_sizes = outliers, failing_sizes
        self.sign, self.random_state = sign, random_state

    def fit(self, X, y):
        if self.size in self.failing_sizes:
            raise ArithmeticError("simulated failure")
        self.y_ = y
        return self

    def is_interpolating(self):
        return (self.sign * (self.size - self.threshold - self.seed_offset * self.random_state) >= 0) != (
            self.size in self.outliers
        )

    def predict(self, X):
        return np.where((np.arange(len(X)) % 5 == 0) & (not self.is_interpolating()), 1 - self.y_, self.y_)


def run_search(estimator, values, name="size", data=(X, Y), **options):
    return locate_threshold(estimator, *data[:2], param_name=name, param_range=values, verbose=False, **options)


@settings(max_examples=25)
@given(size=st.integers(1, 5000), threshold_fraction=st.floats(-0.1, 1.1), sign=st.sampled_from([1, -1]))
def test_search_of_5000_values_takes_at_most_20_fits(size, threshold_fraction, sign):
    threshold, capacity = round(threshold_fraction * size), "increasing" if sign == 1 else "decreasing"
    result = run_search(StepErrorClassifier(threshold=threshold, sign=sign), range(1, size + 1), capacity=capacity)
    values = np.arange(1, size + 1)
    expected = interpolation_threshold(values, 0.2 * (sign * (values - threshold) < 0), capacity=capacity)
    assert (result.value, result.bracket) == (expected.value, expected.bracket)
    assert result.n_runs_trained == len(result.results) == len(result.tried) <= 20


@settings(max_examples=40)
@given(threshold=st.integers(4, 24), outlier=st.integers(1, 30))
def test_bracket_with_one_outlier_matches_the_full_grid(threshold, outlier):
    values = np.arange(1, 31)
    expected = interpolation_threshold(values, 0.2 * ((values < threshold) != (values == outlier)))
    assert run_search(StepErrorClassifier(threshold=threshold, outliers=(outlier,)), values).bracket == expected.bracket


@pytest.mark.parametrize("pattern", ["x..x.x..", "x.x.x..", "xx.xx..", "x..xx.."])
def test_bracket_matches_the_full_grid_when_the_error_oscillates_around_tol(pattern):
    for start in (60, 61, 62, 63):
        errors = 0.2 * np.array([mark == "x" for mark in ("x" * start + pattern).ljust(200, ".")])
        result = run_search(StepErrorClassifier(outliers=tuple(np.flatnonzero(errors).tolist())), range(200))
        assert result.bracket == interpolation_threshold(range(200), errors).bracket


@pytest.mark.parametrize(
    ("threshold", "sign", "bracket", "outside", "message"),
    [
        (50, 1, (20, None), "above", "above the range: training does not interpolate even at size=20"),
        (5, 1, (None, 10), "below", "below the range: training interpolates even at size=10"),
        (15, 1, (14, 15), None, "interpolates at size=15, and not at 14"),
        (15, -1, (16, 15), None, "interpolates at size=15, and not at 16"),
    ],
)
def test_search_infers_the_direction_and_reports_the_bracket(threshold, sign, bracket, outside, message):
    result = run_search(StepErrorClassifier(threshold=threshold, sign=sign), range(20, 9, -1))
    assert (result.bracket, result.outside, result.interval) == (bracket, outside, None) and message in repr(result)
    assert len(result.plot().boundaries_) == (outside is None)


class UShapedErrorClassifier(StepErrorClassifier):
    """Its error is `seed_offset` percent within 2 of `threshold`, and rises by one point for each further step."""

    def predict(self, X):
        error_count = 2 * (max(0, abs(self.size - self.threshold) - 2) + self.seed_offset)
        return np.where(np.arange(len(X)) < error_count, 1 - self.y_, self.y_)


@pytest.mark.parametrize("center", [4, 11, 23, 45, 52])
def test_threshold_is_the_start_of_an_inner_interval_that_interpolates(center):
    result = run_search(UShapedErrorClassifier(threshold=center), range(60), tol=0)
    assert (result.bracket, result.outside) == ((center - 3, center - 2), None) and len(result.tried) < 25


def test_repr_reports_the_lowest_error_if_no_value_interpolates():
    result = run_search(UShapedErrorClassifier(threshold=20, seed_offset=5), range(60))
    assert result.value is None and "at no value tried. Its lowest error is 5.0%, at size=18" in repr(result)


@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
def test_search_finds_the_threshold_below_diverging_learning_rates(optimizer, rows):
    estimator, rates = make_classifier("mlp", epochs=15, optimizer=optimizer), np.logspace(-4, 4, 17)
    result = run_search(estimator, rates, "lr", rows)
    errors = [estimator.set_params(lr=lr).fit(*rows[:2]).history_["train_error"].iloc[-1] for lr in result.bracket]
    assert result.outside is None and result.bracket[0] < result.value and errors[0] > 0.01 >= errors[1]


def test_interval_spans_the_per_repeat_thresholds():
    result = run_search(StepErrorClassifier(threshold=30, seed_offset=7), range(100), repeats=3)
    assert (result.value, result.interval) == (44, (30, 44)) and "from 30 to 44" in repr(result)
    assert run_search(StepErrorClassifier(threshold=30, seed_offset=7), range(100), repeats=3, tol=0.1).value == 37
    assert run_search(StepErrorClassifier(threshold=30, seed_offset=70), range(100), repeats=2).interval == (30, np.inf)


def test_parallel_search_gives_the_same_bracket_in_fewer_rounds(monkeypatch):
    round_sizes, train = [], Workers.train
    monkeypatch.setattr(Workers, "train", lambda *args: (round_sizes.append(len(args[2])), train(*args))[1])
    estimator = StepErrorClassifier(threshold=300, outliers=(296, 298, 303))
    serial = run_search(estimator, range(1000))
    assert set(round_sizes) == {1}
    round_sizes.clear()
    with parallel_config("threading"):
        parallel = run_search(estimator, range(1000), n_jobs=3)
    assert parallel.bracket == serial.bracket and max(round_sizes) == 3 and len(round_sizes) < 0.7 * serial.n_runs


def test_failed_run_raises_only_if_the_result_depends_on_it():
    with pytest.raises(ValueError, match="size=5, which raised ArithmeticError: simulated failure"):
        run_search(StepErrorClassifier(threshold=5, failing_sizes=(5,)), range(20))
    with parallel_config("threading"):
        result = run_search(StepErrorClassifier(threshold=2, failing_sizes=(7,)), range(20), n_jobs=8)
    assert result.value == 2 and result.n_runs > len(result.tried)


def test_non_numeric_values_keep_their_order(tmp_path):
    digits, layers = load_digits(return_X_y=True), [(1,), (2, 2), (60,), (60, 60), (90, 90)]
    network = make_pipeline(StandardScaler(), MLPClassifier(learning_rate_init=0.03, tol=1, n_iter_no_change=30))
    result = run_search(network, layers, "mlpclassifier__hidden_layer_sizes", digits, train_size=50, store=tmp_path)
    assert result.bracket == ThresholdSearch.load(tmp_path).bracket == ((2, 2), (60,)) and result.value == (60,)
    assert result.table["threshold"].item() == "(60,)"
    assert [label.get_text() for label in result.plot().ax_.get_xticklabels()][:3] == ["(1,)", "(2, 2)", "(60,)"]


def test_dict_param_range_returns_values_and_not_labels():
    result = run_search(
        StepErrorClassifier(threshold=20, seed_offset=10),
        {"tiny": 1, "small": 20, "medium": 30, "large": 40},
        repeats=2,
    )
    assert (result.value, result.bracket, result.interval) == (30, (20, 30), (20, 30)) and "size=medium" in repr(result)


def test_param_grid_gives_a_train_size_threshold_per_candidate():
    digits, sizes, depths = load_digits(return_X_y=True), range(10, 200, 10), [1, 6, 8, 30]
    result = run_search(DecisionTreeClassifier(), sizes, "train_size", digits, param_grid={"max_depth": depths})
    table = result.table
    assert table["max_depth"].tolist() == depths and table["outside"].fillna("").tolist() == ["below", "", "", "above"]
    assert table["threshold"].is_monotonic_increasing is False and table["threshold"][1:].is_monotonic_increasing
    for row in table[1:3].itertuples():
        tried = result.tried.query("max_depth == @row.max_depth").set_index("train_size")["interpolates"]
        assert tried[list(row.bracket)].tolist() == [False, True] and row.bracket[0] == row.threshold + 10
    with pytest.raises(AttributeError, match="see table"):
        _ = result.value
    display = result.plot()
    x, y = display.boundaries_[0].get_data()
    assert y.tolist() == depths and x[1:3].tolist() == table["threshold"][1:3].tolist() and np.isnan(x[[0, 3]]).all()
    assert len(display.points_[0].get_xdata()) == result.tried["interpolates"].sum()
    assert len(result.plot(against=None).lines_) == 4


def test_freeze_level_search_starts_at_the_highest_level_skips_validation_and_pauses_runs(source, target, monkeypatch):
    estimator, levels = (
        make_classifier("resnet18", source, epochs=80, lr=0.03, batch_size=30),
        np.arange(3, 5.01, 0.125),
    )
    data = {"train_size": [30], "label_noise": [0.2]}
    expected = run_sweep(estimator, {"freeze_level": np.arange(4.25, 5.01, 0.25)} | data, target)
    evaluated, evaluate = set(), Run.evaluate_chunk
    monkeypatch.setattr(Run, "evaluate_chunk", lambda *args: (evaluated.add(args[1]), evaluate(*args)))
    result = run_search(estimator, levels, "freeze_level", target, train_size=30, label_noise=0.2)
    # A level at an odd eighth freezes the same layers as the quarter below it.
    assert result.value == expected.summary("freeze_level")["threshold"].item() + 0.125 == result.bracket[0] - 0.125
    assert evaluated == {"train"} and "val_error" not in result.results
    assert result.results["freeze_level"][0] == 5 and result.tried["n_trainable_params"].is_unique
    last_epochs = result.results.groupby("freeze_level")["epoch"].max()
    assert last_epochs[5] == 80 and last_epochs.iloc[0] < 80
    search_rows = result.results[result.results["freeze_level"] == last_epochs.index[0]]
    sweep_rows = expected.results_[expected.results_["freeze_level"] == last_epochs.index[0] - 0.125][
        : len(search_rows)
    ]
    assert_same_table(*(rows[["train_loss", "seconds"]] for rows in (search_rows, sweep_rows)))
    assert not search_rows["train_error"].tail(3).any()


def test_scratch_baseline_has_the_source_width_and_only_level_0(source, target):
    grid = {"source_weights": {"digits": source, "scratch": None}}
    result = run_search(make_classifier(width=None, epochs=1), range(6), "freeze_level", target, param_grid=grid)
    counts = result.tried.set_index(["source_weights", "freeze_level"])["n_trainable_params"]
    assert counts["scratch"].to_dict() == {0: counts["digits", 0]} and len(result.table) == 2


def test_search_accepts_a_pipeline_that_ends_in_a_network(rows):
    pipeline = make_pipeline(StandardScaler(), make_classifier("mlp", epochs=10, lr=0.01))
    assert run_search(pipeline, [1, 64], "transferclassifier__width", rows).bracket == (1, 64)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "freeze_levels"}, "Invalid parameter 'freeze_levels'"),
        ({"values": range(7)}, "levels 0 to 5"),
        ({"values": []}, "param_range must list"),
        ({"values": 4}, "param_range must list"),
        ({"values": [1, np.nan]}, "NaN"),
        ({"values": range(10**12)}, "past the limit"),
        ({"name": "train_size", "values": [20, 71]}, "70 training samples"),
        ({"name": "train_size", "values": [20, 0.5]}, "only counts or only fractions"),
        ({"param_grid": {"freeze_level": [1]}}, "given twice"),
        ({"param_grid": {"label_noise": [0.1]}, "label_noise": 0.2}, "given twice"),
        ({"tol": 1}, "tol must"),
        ({"capacity": "up"}, "capacity must"),
        ({"repeats": 0}, "repeats must"),
        ({"X_val": X}, "together"),
    ],
)
def test_invalid_search_options_raise_before_training(options, message, source, target, monkeypatch):
    monkeypatch.setattr(Run, "begin_epoch", lambda self: pytest.fail("training began"))
    with pytest.raises(ValueError, match=message):
        run_search(
            make_classifier("resnet18", source),
            **{"values": range(6), "name": "freeze_level", "data": target} | options,
        )


def test_invalid_range_end_of_a_sklearn_estimator_raises():
    with pytest.raises(ValueError, match="'alpha' parameter"):
        run_search(RidgeClassifier(), [-1, 1, 10], "alpha")
