"""Thresholds and summaries: the inference of settings, the combination of runs, and the recommendations."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from skdd.analysis import best_settings, find_double_descent, interpolation_threshold, summarize

WIDTH_TABLE = pd.DataFrame({"width": [1, 2, 4, 8, 16, 32, 64], "val_error": [0.6, 0.4, 0.3, 0.42, 0.33, 0.25, 0.2]})


def make_run(epochs, val_error, **columns):
    """Return one run's rows. `val_error` and each of `columns` is a constant or a function of the epoch."""
    epoch = np.arange(1, epochs + 1)
    values = {name: value(epoch) if callable(value) else value for name, value in columns.items()}
    return pd.DataFrame(values | {"epoch": epoch, "val_error": val_error(epoch) if callable(val_error) else val_error})


def make_decay(floor):
    """Return a function of the epoch that decreases toward `floor`."""
    return lambda epoch: floor + 0.3 / epoch


def get_recommendation(summary):
    return summary.recommendations.to_dict("records")[0]


@pytest.mark.parametrize(
    ("errors", "value", "bracket"),
    [
        ([0.5, 0.2, 0.01, 0], 2, (1, 2)),
        ([0, 0, 0], 0, (None, 0)),
        ([0.5, 0.2, 0.02], None, (2, None)),
        ([0.5, 0, 0, 0, 0.1, 0, 0, 0], 1, (0, 1)),
        ([0.5, 0, 0.2, 0, 0, 0, 0, 0], 3, (2, 3)),
        ([0.5, 0, 0, 0.2, 0.2, 0.2], None, (5, None)),
        ([0.5] * 20 + [0] * 70 + [0.1] * 10, 20, (19, 20)),
        ([0.6, 0, 0, 0, 0, 0.05], 1, (0, 1)),
        ([[0.5, 0.03, 0.015], [0.5, 0, 0]], 2, (1, 2)),
    ],
)
def test_threshold_value_and_bracket(errors, value, bracket):
    threshold = interpolation_threshold(np.arange(np.shape(errors)[-1]), errors)
    assert (threshold.value, threshold.bracket) == (value, bracket)


def test_short_curve_noise_comes_from_repeats_or_n_val():
    x, errors = range(5), np.array([0.30, 0.28, 0.30, 0.28, 0.27])
    assert [find_double_descent(x, errors, n_val=n).shape for n in (500, 50_000)] == ["monotone", "double_descent"]
    noise = np.random.default_rng(0).standard_normal((4, 5))
    assert [find_double_descent(x, errors + std * noise).shape for std in (0.03, 0.001)] == [
        "monotone",
        "double_descent",
    ]


def test_epoch_jitter_is_not_a_peak_along_a_parameter():
    def classify_cases(jitter):
        grid = pd.MultiIndex.from_product([range(20), range(6), range(1, 41)], names=["case", "width", "epoch"])
        table = grid.to_frame(index=False).assign(val_error=np.random.default_rng(0).normal(0.3, jitter, len(grid)))
        table.loc[table["width"] == 2, "val_error"] += 0.02
        return summarize(table, "width", n_val=100_000)["shape"]

    assert (classify_cases(0.001) == "double_descent").all() and (
        classify_cases(0.03) == "double_descent"
    ).mean() <= 0.1


def test_tie_is_broken_by_mean_over_epochs_and_small_n_val_is_reported():
    errors = [0.4, 0.0, 0.4, 0.3, 0.0, 0.0]
    table = pd.DataFrame({"freeze_level": [0] * 3 + [5] * 3, "epoch": [1, 2, 3] * 2, "val_error": errors})
    assert best_settings(table)[["freeze_level", "epoch"]].to_numpy().tolist() == [[5, 2]]
    assert "only 7 validation samples" in summarize(table, n_val=7).text


@pytest.mark.parametrize(
    ("x", "errors", "message"),
    [
        ([1, 2, 3], [30, 20, 10], "percentages"),
        ([1, 2], [0.1, 0.2, 0.3], "must have shape"),
        ([1, 1, 2], [0.1, 0.2, 0.3], "duplicate value 1"),
        ([], [], "no finite values"),
    ],
)
def test_invalid_curve_raises(x, errors, message):
    with pytest.raises(ValueError, match=message):
        find_double_descent(x, errors)


def test_shuffled_table_with_missing_rows():
    rng, epochs = np.random.default_rng(0), np.arange(1, 101)
    bump = np.exp(-(((epochs - 40) / 10) ** 2))
    table = pd.concat(
        pd.DataFrame({"model": model, "seed": seed, "epoch": epochs, "loss": rng.random(100)}).assign(
            val_error=level + height * bump + 0.002 * rng.standard_normal(100), train_error=np.exp(-epochs / 10)
        )
        for model, level, height in [("a", 0.3, 0.05), ("b", 0.2, 0)]
        for seed in (0, 1)
    ).sample(frac=0.95, random_state=0)
    summary = summarize(table).set_index("model")
    assert summary["shape"].to_dict() == {"a": "double_descent", "b": "monotone"}
    assert best_settings(table)["model"].tolist() == ["b"]
    with pytest.raises(ValueError, match="Several rows"):
        summarize(table.drop(columns="seed"))
    with pytest.raises(ValueError, match="no column 'val_error'"):
        summarize(table.rename(columns={"val_error": "test_error"}))
    assert "<script>" not in summarize(table.replace({"a": "<script>"}))._repr_html_()


@pytest.mark.parametrize(
    "runs",
    [
        [(60, make_decay(0.17)), (120, make_decay(0.23)), (200, make_decay(0.2))],
        [(100, lambda e: 0.2 + 0.002 * e), (200, lambda e: 0.3 - 0.0003 * e), (200, lambda e: 0.3 - 0.0002 * e)],
    ],
)
def test_early_stopped_runs_cause_no_peak(runs):
    summary = summarize(pd.concat(make_run(epochs, errors, seed=i) for i, (epochs, errors) in enumerate(runs)))
    assert summary["shape"].tolist() == ["monotone"] and "differ in length" in summary.text


def test_best_error_includes_early_stopped_folds():
    hard = [make_run(40, lambda e: 0.4 + 0.0002 * (e - 25) ** 2, fold=fold) for fold in (0, 1)]
    easy = [make_run(200, make_decay(0.1), fold=fold) for fold in (2, 3, 4)]
    assert best_settings(pd.concat(hard + easy))["val_error"][0] >= (2 * 0.4 + 3 * 0.1) / 5


def test_interrupted_run_does_not_penalize_its_setting():
    good = [make_run(epochs, make_decay(0.1), model="good", seed=seed) for seed, epochs in enumerate([100, 100, 3])]
    bad = [make_run(100, make_decay(0.12), model="bad", seed=seed) for seed in range(3)]
    best = best_settings(pd.concat(good + bad))
    assert best.to_numpy().tolist() == [["good", 100, pytest.approx(0.103)]]


@pytest.mark.parametrize("along", ["epoch", "width"])
@pytest.mark.parametrize("failed", [True, False])
def test_missing_hard_fold_does_not_favor_a_setting(along, failed):
    runs = [
        make_run(5, 0.1 + 0.02 * width + 0.3 * fold, width=width, fold=fold) for width in (1, 2, 3) for fold in (0, 1)
    ]
    runs[-1] = runs[-1].tail(int(failed)).assign(val_error=np.nan)
    summary = summarize(pd.concat(runs), along)
    assert get_recommendation(summary)["width"] == 1 and (summary["shape"] != "double_descent").all()
    assert ("Passed over, as a run failed: width=3" in summary.text) == failed


def test_early_stopped_setting_is_not_a_peak_along_a_parameter():
    table = pd.concat(
        make_run(4 if width == 3 else 100, make_decay(0.3 - 0.01 * width), width=width) for width in range(1, 7)
    )
    summary = summarize(table, "width", n_val=10_000)
    assert summary[["epoch", "shape"]].to_numpy().tolist() == [[100, "monotone"]] and "at width 3" in summary.text
    assert summarize(table, "width", "last", n_val=10_000)["peak"].tolist() == [3]


@pytest.mark.parametrize("burst_length", [1, 6])
def test_late_burst_at_one_freeze_level_is_ignored(burst_length):
    def make_level_run(level, error):
        is_burst = lambda e: (level == 0) & (e > 100 - burst_length)  # noqa: E731
        train = lambda e: np.exp(-e / 5) + 0.3 * (level == 3) + 0.2 * is_burst(e)  # noqa: E731
        return make_run(
            100, lambda e: error + 0.2 * is_burst(e), freeze_level=level, train_error=lambda e: train(e).clip(0, 1)
        )

    table = pd.concat(map(make_level_run, range(4), [0.2, 0.25, 0.4, 0.3]))
    summary = summarize(table, "freeze_level", n_val=4000)
    assert summary[["threshold", "peak", "best", "best_error"]].to_numpy().tolist() == [[2, 2, 0, pytest.approx(0.2)]]


def test_outlier_at_last_epoch_is_not_selected():
    noise = np.random.default_rng(0).normal(0, 0.002, (2, 100))
    noise[1, -1] = -0.08
    table = pd.concat(make_run(100, 0.2 + 0.02 * i + noise[i], width=i) for i in range(2))
    assert best_settings(table)["width"].tolist() == summarize(table, "width")["best"].tolist() == [0]


def test_recommendation_matches_best_column():
    rng, width = np.random.default_rng(0), np.arange(1, 61)
    table = pd.DataFrame({"width": width, "val_error": 0.2 + 1e-4 * (width - 40) ** 2 + rng.normal(0, 0.01, 60)})
    summary, best = summarize(table, "width"), best_settings(table)
    assert summary["best"][0] == best["width"][0] != table["width"][table["val_error"].idxmin()]
    assert f"Use width={best['width'][0]}: validation error {summary['best_error'][0]:.3f}" in summary.text

    table = pd.concat(
        make_run(50, lambda e, w=w: 0.3 - 0.01 * w + 1e-4 * w * (e - 20) ** 2, width=w) for w in (1, 2, 3)
    )
    summary = summarize(table, "width", [50, "best"])
    assert summary[["epoch", "best"]].to_numpy().tolist() == [[50, 1], ["best", 3]]
    assert best_settings(table).to_numpy().tolist() == [[3, 20, summary["best_error"][1]]]


def test_recommendation_reports_last_epoch_and_settings_within_noise():
    table = pd.concat(
        make_run(30, make_decay(floor), model=model) for model, floor in {"a": 0.2, "b": 0.205, "c": 0.3}.items()
    )
    summary = summarize(table, n_val=2000)
    assert get_recommendation(summary)["within_noise"] == [{"model": "b"}] and "is the last epoch" in summary.text
    assert get_recommendation(summarize(table, n_val=10**6))["within_noise"] == []
    assert "last epoch" not in summarize(make_run(30, lambda e: 0.2 + 1e-3 * (e - 10) ** 2)).text


def test_repr_starts_with_conclusions_and_deduplicates_notes():
    table = pd.concat(
        make_run(30, make_decay(0.2 + 0.1 * level), freeze_level=level, train_error=0.3) for level in range(4)
    )
    printed = repr(summarize(table))
    assert printed.splitlines()[0].endswith("no peak in 4.")
    assert printed.splitlines()[1].startswith("Use freeze_level=0 for 30 epochs")
    assert printed.count("Never interpolates") == printed.count("train longer") == 1


@pytest.mark.parametrize("along", ["width", "n_params"])
@pytest.mark.parametrize("epochs", [None, [50, 100]])
def test_measurements_and_axis_dependent_columns_are_not_settings(along, epochs):
    table = WIDTH_TABLE.assign(n_params=795 * WIDTH_TABLE["width"], regime=["under"] * 3 + ["over"] * 4)
    table = table.merge(pd.DataFrame({"depth": [1, 2]}), how="cross").eval("n_params = n_params * depth")
    table = table.merge(pd.DataFrame({"epoch": epochs}), how="cross") if epochs else table
    table = table.assign(f1_macro=1 - table["val_error"], train_error_clean=0.0, norm=np.arange(len(table)) / 7)
    summary = summarize(table, along, n_val=5000)
    assert summary[["depth", "shape"]].to_numpy().tolist() == [[1, "double_descent"], [2, "double_descent"]]
    assert summary.columns.get_loc("threshold") == 1 + bool(epochs)


def test_models_with_interleaved_sizes_are_separate_curves():
    table = pd.DataFrame({"size": range(1, 9), "model": ["a", "b"] * 4, "val_error": [0.2, 0.4] * 4})
    assert summarize(table, "size")["model"].tolist() == ["a", "b"]


def test_seeds_that_differ_from_point_to_point_are_repeats():
    table = pd.concat([WIDTH_TABLE] * 3, ignore_index=True)
    table = table.assign(seed=table.index, val_error=table["val_error"] + np.random.default_rng(0).normal(0, 0.01, 21))
    assert summarize(table, "width")[["peak", "tentative"]].to_numpy().tolist() == [[8, False]]


def test_only_error_increasing_with_train_size_is_overfitting():
    table = pd.DataFrame({"train_size": [50, 100, 200, 400], "val_error": [0.8, 0.7, 0.6, 0.5], "train_error": 0.0})
    summary = summarize(table, n_val=1000)
    assert summary["shape"].tolist() == ["monotone"] and "Use train_size=400" in summary.text
    assert summarize(table.eval("val_error = 1 - val_error"), "train_size")["shape"].tolist() == ["overfitting"]


def test_training_and_validation_on_separate_rows():
    parts = [make_run(12, make_decay(0.1)), make_run(12, np.nan, train_error=lambda e: np.maximum(0, 0.5 - 0.1 * e))]
    assert summarize(pd.concat(parts))["threshold"].tolist() == [5]


def test_loss_peak_is_detected_when_error_is_monotone():
    table = pd.DataFrame({"width": [4, 16, 64], "val_error": [0.5, 0.4, 0.3], "val_loss": [2.5, 8.0, 6.4]})
    assert summarize(table, "width")["shape"].tolist() == ["monotone"]
    summary = summarize(table, "width", metric="val_loss")
    assert summary[["peak", "height", "best"]].to_numpy().tolist() == [[16, pytest.approx(1.6), 4]]


@pytest.mark.parametrize("name", ["f1_macro", "neg_log_loss", "val_accuracy", "d2_absolute_error_score", "custom"])
def test_scores_are_maximized(name):
    table = pd.DataFrame({"width": WIDTH_TABLE["width"], name: (name != "neg_log_loss") - WIDTH_TABLE["val_error"]})
    options = {"metric": name, "greater_is_better": True if name == "custom" else None}
    assert summarize(table, "width", n_val=5000, **options)[["peak", "best"]].to_numpy().tolist() == [[8, 64]]
    assert best_settings(table, **options).to_dict("records") == [{"width": 64, name: pytest.approx(table[name].max())}]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric": "custom"}, "Pass greater_is_better"),
        ({"metric": "model", "greater_is_better": True}, "must be numeric"),
        ({"along": "model"}, "ordered axis"),
        ({"at_epoch": 2}, "along a parameter"),
        ({"along": "width", "at_epoch": "first"}, "at_epoch must be"),
        ({"along": "width", "at_epoch": [2, 9]}, "outside the evaluated epochs"),
    ],
)
def test_invalid_options_raise(options, message):
    with pytest.raises(ValueError, match=message):
        summarize(make_run(5, 0.3, width=1, model="a", custom=2.0), **options)


def test_analysis_plot_and_cli_do_not_import_torch():
    code = "import sys, skdd.analysis, skdd.plot, skdd._cli; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
