"""The verdict on one curve: synthetic, simulated, and real with a known shape."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from verdict_rates import NOISE_KINDS, PEAK_SHAPES, classify_simulated_curves, simulate_curve

from skdd.analysis import find_double_descent, read_log, summarize

FAST_SETTINGS = settings(derandomize=True, database=None, deadline=None, max_examples=40)
EPOCH = np.arange(1, 301)
JITTER = np.random.default_rng(0).normal(0, 0.002, 300)
# Three repeats of a ResNet-18 on 100 digits, after 150 epochs.
LEVELS = np.array([3, 4, 4.25, 4.5, 4.75, 5])
LEVEL_ERRORS = np.array(
    [
        [0.312, 0.339, 0.338, 0.375, 0.400, 0.347],
        [0.267, 0.267, 0.328, 0.342, 0.362, 0.319],
        [0.317, 0.311, 0.288, 0.343, 0.366, 0.304],
    ]
)


def make_peak(peak_epoch, height=0.05):
    """Return a peak over EPOCH that is Gaussian in the logarithm of the epoch."""
    return height * np.exp(-3 * np.log(EPOCH / peak_epoch) ** 2)


def make_train_error(threshold):
    """Return a training error over EPOCH that decays to the tolerance at epoch `threshold`."""
    return 0.9 * (0.01 / 0.9) ** (EPOCH / threshold)


@pytest.mark.parametrize(
    ("train_error", "shape", "is_near", "expected_text"),
    [
        (make_train_error(100), "double_descent", True, "Double descent"),
        (np.linspace(0.9, 0.5, 300), "bump", False, "training error there is still"),
        (make_train_error(8), "bump", False, "long before"),
        (None, "double_descent", None, "a learning-rate schedule or a transient cannot be ruled out"),
    ],
)
def test_only_a_peak_near_the_threshold_is_a_double_descent(train_error, shape, is_near, expected_text):
    verdict = find_double_descent(EPOCH, 0.3 + make_peak(80) + JITTER, train_error)
    assert (verdict.shape, verdict.near_interpolation) == (shape, is_near) and expected_text in str(verdict)
    assert verdict.peak == pytest.approx(80, rel=0.15) and verdict.p_value < 0.01
    assert verdict.height_interval[0] < 0.05 < verdict.height_interval[1]


@pytest.mark.parametrize("jitter", [JITTER, 3 * JITTER])
@pytest.mark.parametrize("transient", [0.03, 0.08, 0.2])
def test_an_early_transient_does_not_hide_the_double_descent(transient, jitter):
    verdict = find_double_descent(EPOCH, 0.3 + make_peak(6, transient) + make_peak(100) + jitter, make_train_error(120))
    assert verdict.shape == "double_descent" and verdict.peak == pytest.approx(100, rel=0.15)


@pytest.mark.parametrize(
    ("lr", "shape"),
    [
        (np.where(EPOCH <= 150, 0.1, 0.01), "bump"),
        (np.minimum(EPOCH / 150, 1), "bump"),
        (np.full(300, 0.1), "double_descent"),
        (EPOCH**-0.5, "double_descent"),
    ],
)
def test_a_rise_that_ends_with_a_change_of_the_learning_rate_is_a_bump(lr, shape):
    errors = np.where(EPOCH <= 150, 0.25 + 0.5 / EPOCH + 0.0004 * EPOCH, 0.22) + JITTER
    assert find_double_descent(EPOCH, errors, lr=lr).shape == shape


def test_lr_drop_after_the_peak_does_not_change_the_shape():
    errors, lr = 0.3 + make_peak(60) - 0.1 * (EPOCH > 250) + JITTER, np.where(EPOCH > 250, 0.01, 0.1)
    assert find_double_descent(EPOCH, errors, make_train_error(70), lr=lr).shape == "double_descent"


def test_training_error_burst_is_not_a_second_descent():
    burst = np.where(EPOCH >= 130, np.exp(-(EPOCH - 130) / 3), 0)
    errors = 0.2 - 0.1 * np.exp(-EPOCH / 10) + 0.1 * burst + JITTER
    assert find_double_descent(EPOCH, errors, np.exp(-EPOCH / 6) + 0.08 * burst).shape == "overfitting"


def test_single_outlier_is_a_peak_only_in_all_repeats_or_at_the_threshold():
    x, noise = np.arange(16), np.random.default_rng(0).normal(0, 0.002, (3, 16))
    errors = 0.3 + 0.1 * (x == 8) + noise
    assert find_double_descent(x, errors[0]).shape == "monotone"
    assert find_double_descent(x, [errors[0], *(0.3 + noise[1:])]).shape == "monotone"
    assert find_double_descent(x, errors).peak == 8
    assert find_double_descent(x, errors[0], np.maximum(0, 0.4 - 0.05 * x), n_val=4000).peak == 8


def test_single_short_run_is_tentative_and_duplicates_are_not_repeats():
    errors = np.array([0.30, 0.28, 0.31, 0.28, 0.27])
    single_run = find_double_descent(range(5), errors, n_val=1000)
    assert single_run.tentative and "Tentative" in str(single_run)
    assert find_double_descent(range(5), [errors] * 3, n_val=1000).p_value == single_run.p_value


def test_threshold_interval_spans_the_repeats():
    errors = [0.3 + JITTER] * 3
    train = [make_train_error(epoch) for epoch in (50, 60, 70)]
    verdict = find_double_descent(EPOCH, errors, train)
    assert verdict.threshold_interval == (50, 70) and 50 < verdict.threshold < 70
    assert find_double_descent(EPOCH, errors[0], train[0]).threshold_interval is None


def classify_levels(errors, levels=LEVELS, **options):
    """Return the verdict along freeze `levels`, of which all but level 5 interpolate."""
    return find_double_descent(levels, errors, 0.2 * (np.asarray(levels) == 5), capacity="decreasing", **options)


@pytest.mark.parametrize("indices", [[1, 3, 4, 5], [0, 1, 2, 3, 4, 5]])
def test_peak_at_the_threshold_is_detected_on_a_coarse_and_a_fine_grid(indices):
    verdict = classify_levels(LEVEL_ERRORS[:, indices], LEVELS[indices])
    assert (verdict.shape, verdict.peak, verdict.valley) == ("double_descent", 4.75, 5)
    accuracies = classify_levels(1 - LEVEL_ERRORS[::-1, indices], LEVELS[indices], metric="accuracy")
    assert accuracies.p_value == pytest.approx(verdict.p_value)
    assert verdict.height == pytest.approx(0.0527, abs=1e-4) and verdict.height_interval[0] > 0


@FAST_SETTINGS
@given(st.integers(0, 10**6), st.integers(1, 12), st.floats(0.001, 0.03))
def test_distant_points_and_repeat_offsets_do_not_weaken_a_peak_at_the_threshold(seed, point_count, std):
    rng = np.random.default_rng(seed)
    errors = np.hstack([rng.normal(0.3, std, (3, point_count)), LEVEL_ERRORS]) + rng.uniform(0, 0.3, (3, 1))
    verdict = classify_levels(errors, [*np.linspace(0, 2.5, point_count), *LEVELS])
    assert verdict.shape == "double_descent" and verdict.p_value <= classify_levels(LEVEL_ERRORS).p_value + 1e-9


def test_same_peak_away_from_the_threshold_gets_no_threshold_test():
    assert find_double_descent(LEVELS, LEVEL_ERRORS, 0.02 * (LEVELS > 3), capacity="decreasing").p_value > 0.05


def test_near_miss_is_inconclusive_and_has_a_position_an_interval_and_a_repeat_count():
    errors, train = [0.530, 0.571, 0.562, 0.508], [0, 0, 0.05, 0.4]
    verdict = find_double_descent([4, 4.5, 4.75, 5], errors, train, n_val=2000, capacity="decreasing", jitter=0.015)
    assert (verdict.shape, verdict.peak, verdict.height) == ("inconclusive", 4.5, pytest.approx(0.041))
    assert verdict.height_interval[0] == 0 and verdict.height_interval[1] > 0.041 and 0.05 < verdict.p_value <= 0.2
    assert f"About {verdict.required_repeats} repeats would settle it" in str(verdict)


def test_near_miss_far_from_the_threshold_is_not_inconclusive():
    shapes = [
        find_double_descent(LEVELS, LEVEL_ERRORS, train, capacity="decreasing").shape
        for train in (None, np.full(6, 0.5))
    ]
    assert shapes[0] == "inconclusive" and shapes[1] in ("monotone", "overfitting")


def test_error_rates_on_simulated_curves_with_a_threshold():
    table = classify_simulated_curves(40, seed=7, lengths=[(6, 8)], repeats=[3], threshold=True)
    rates = table.groupby("kind")[["called", "inconclusive", "settled"]].mean()
    assert rates.loc["false", "called"] <= 0.06 and rates.loc["false", "inconclusive"] <= 0.15
    assert rates.loc["found", "called"] >= 0.7 and rates.loc["found", "settled"] >= 0.8


def test_error_rates_on_simulated_curves():
    table = classify_simulated_curves(20, seed=7, lengths=[(12, 19), (50, 80)]).query(
        "repeats == 3 or points == '50-80'"
    )
    peak_rates = table.groupby("kind")["called"].mean()
    assert peak_rates["false"] <= 0.06 and peak_rates["found"] >= 0.95


@FAST_SETTINGS
@given(st.integers(0, 10**6), st.sampled_from(NOISE_KINDS), st.sampled_from([0, 5]))
def test_a_verdict_ignores_the_order_of_points_and_repeats_and_the_sign_of_a_score(seed, noise, peak):
    rng = np.random.default_rng(seed)
    x, errors, *_ = simulate_curve(rng, (12, 40), noise, peak, repeats=3)
    order = rng.permutation(len(x))
    a, b = find_double_descent(x, errors), find_double_descent(x[order], 1 - errors[::-1, order], metric="accuracy")
    assert (a.shape, a.valley, a.peak, a.best) == (b.shape, b.valley, b.peak, b.best)


@FAST_SETTINGS
@given(arrays(float, st.integers(1, 30), elements=st.floats(0, 1)), st.integers(0, 30))
def test_a_curve_that_falls_and_then_rises_has_no_peak(values, valley_index):
    errors = np.concatenate([np.sort(values[:valley_index])[::-1], np.sort(values[valley_index:])])
    assert find_double_descent(range(len(errors)), errors, n_val=10**6).peak is None


@settings(FAST_SETTINGS, max_examples=60)
@given(st.data(), st.tuples(st.integers(1, 4), st.integers(1, 14)), st.sampled_from(["increasing", "decreasing"]))
def test_verdict_is_consistent_for_arbitrary_rates_with_missing_values(data, shape, capacity):
    errors, train = (
        data.draw(arrays(float, shape, elements=st.floats(0, 1) | st.sampled_from([np.nan, 0.0]), fill=st.nothing()))
        for _ in range(2)
    )
    errors[0, 0] = train[0, 0] = 0.5
    verdict = find_double_descent(range(shape[1]), errors, train, capacity=capacity)
    assert (verdict.p_value <= 0.05) == (verdict.shape in PEAK_SHAPES)
    assert (verdict.peak is not None) == (verdict.shape in (*PEAK_SHAPES, "inconclusive"))
    assert (verdict.required_repeats is not None) == (verdict.shape == "inconclusive")
    assert np.isfinite([verdict.best_error, verdict.noise]).all() and verdict.height >= 0


@pytest.fixture
def summarize_reference(reference):
    def summarize_file(name, along="epoch", **options):
        summary = summarize(read_log(reference / "curves" / f"{name}.csv"), along, **options)
        keys = list(summary.columns[: summary.columns.get_loc("threshold")])
        return summary.set_index(sorted(keys)).to_dict("index") if len(summary) > 1 else summary.iloc[0]

    return summarize_file


def test_verdicts_on_transferred_resnets(summarize_reference):
    large = summarize_reference("resnet18_n4000")
    level4, level5 = large[4, "tiny40_20000"], large[5, "tiny40_20000"]
    assert level4["shape"] == "double_descent"
    assert (level4["valley"], level4["peak"], level4["height"]) == pytest.approx((55, 125, 0.015), rel=0.15)
    assert level5["shape"] == "monotone" and np.isnan(level5["threshold"])
    for source in ("scratch", "tiny40_2000"):
        assert large[0, source]["shape"] == "double_descent"
        assert large[0, source]["height"] == pytest.approx(0.016, abs=0.002)
    small = summarize_reference("resnet18_n640")[0, "tiny40_20000"]
    assert small["shape"] == "monotone" and small["threshold"] == pytest.approx(45, abs=3)


def test_verdicts_on_published_curves_along_epochs(summarize_reference):
    heckel = summarize_reference("heckel_yilmaz_cnn")
    for run in ("base", "fast_head"):
        assert heckel[run]["shape"] == "double_descent" and heckel[run]["peak"] == pytest.approx(160, rel=0.25)
    assert heckel["slow_head"]["shape"] == "overfitting"
    nakkiran = summarize_reference("nakkiran_epochs")
    assert [nakkiran["paper", width]["shape"] for width in (3, 12)] == ["monotone", "overfitting"]
    for run in ("paper", "replication"):
        assert nakkiran[run, 64]["shape"] == "double_descent" and 60 <= nakkiran[run, 64]["peak"] <= 70
    grokking = summarize_reference("grokking")
    assert (grokking["shape"], grokking["threshold"]) == ("monotone", 200)
    assert grokking["best"] == pytest.approx(8400, rel=0.05)


def test_verdicts_on_published_curves_along_width(summarize_reference):
    assert summarize_reference("nakkiran_fig1_width", "width")[["shape", "valley", "peak"]].tolist() == [
        "double_descent",
        4,
        10,
    ]
    gu = summarize_reference("gu_mnist_fc_noise20", "Hidden Neurons")
    assert gu[["shape", "valley", "peak", "height"]].tolist() == [
        "double_descent",
        4,
        12,
        pytest.approx(0.05, abs=5e-3),
    ]
    peaks = {
        name: row["peak"]
        for name, row in summarize_reference("belkin_replication_mnist", "width").items()
        if row["peak"] > 0
    }
    assert peaks == pytest.approx({"belkin_weight_reuse": 50, "no_step_reduce_weight_reuse": 50}, abs=3)


def test_published_peak_is_detected_for_every_grid_length(reference):
    log = read_log(reference / "curves" / "gu_mnist_fc_noise20.csv").query("epoch == 4000")
    for points in range(12, len(log) + 1):
        verdict = find_double_descent(
            *log.head(points)[["Hidden Neurons", "val_error", "train_error"]].T.values, n_val=10_000
        )
        assert (verdict.shape, verdict.peak) == ("double_descent", 12)


@pytest.mark.parametrize("errors", [[0.225, 0.223, 0.242, 0.267, 0.289, 0.175], [0.2, 0.2, 0.2, 0.3, 0.3, 0.18]])
@pytest.mark.parametrize("train", [[0, 0, 0, 0, 0, 0.2], [0, 0, 0, 0.1, 0.15, 0.2]])
def test_highest_freeze_level_is_not_a_spike_and_matches_the_smallest_width(errors, train):
    table = pd.DataFrame({"val_error": errors, "train_error": train})
    by_level = summarize(table.assign(freeze_level=range(6)), "freeze_level", n_val=1000).iloc[0]
    by_width = summarize(table.assign(width=range(6, 0, -1)), "width", n_val=1000).iloc[0]
    assert by_level["shape"] == by_width["shape"] == "double_descent" and by_level["valley"] == 5
    assert by_level["height"] == pytest.approx(by_width["height"])
