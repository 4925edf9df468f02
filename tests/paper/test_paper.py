"""The paper's experiments at small scales, and their verdicts on synthetic curves."""

from dataclasses import asdict, replace

import numpy as np
import pandas as pd
import pytest

from skdd._cli import main
from skdd.datasets import Task, load_task
from skdd.paper import EXPERIMENTS, SCALES, run_experiment, run_experiments, source_estimator

TINY_SCALE = replace(SCALES["smoke"], epochs=1, source_epochs=1, target_sizes=(20,), max_source_size=50)


@pytest.mark.parametrize("name", EXPERIMENTS)
def test_every_experiment_runs_at_smoke_scale(name, tmp_path, capsys):
    assert main(["paper", name, "--scale", "smoke", "--out", str(tmp_path)]) == 0
    (directory,) = tmp_path.glob(f"{name}_*")
    assert {"figure.png", "results.csv", "summary.csv", "verdict.txt"} <= {path.name for path in directory.iterdir()}
    assert "epochs: 8 (full: 8000)" in capsys.readouterr().out
    results, experiment = pd.read_csv(directory / "results.csv"), EXPERIMENTS[name]
    assert ("scratch" in set(results["source_weights"])) == experiment.scratch
    assert set(results["label_noise"]) == ({0, 0.2} if experiment.noiseless else {0.2})
    assert ("freeze_level" in results) == experiment.all_levels
    settings = list(results.filter(["source_weights", "width", "train_size", "label_noise", "freeze_level"]))
    runs = results.sort_values("epoch").groupby(settings)
    assert (runs["epoch"].max() == 8).all() and (runs["train_loss"].first() - runs["train_loss"].last()).mean() > 0.02
    # On five classes, the chance error is 0.8, with a standard deviation of 0.03 for the 200 test images.
    assert runs["val_error"].last().min() < 0.7
    best_errors = pd.read_csv(directory / "summary.csv")["best_error"]
    assert best_errors.between(results["val_error"].min() - 1e-6, results["val_error"].max() + 1e-6).all()


@pytest.mark.parametrize("backbone", ["densenet121", "vit"])
def test_densenet_and_vit_experiments_resume(backbone, tmp_path):
    options = {"task": load_task("digits"), "backbone": backbone, "out": tmp_path, "verbose": False}
    assert [run_experiment("source-size-64", TINY_SCALE, **options).curve.n_runs_trained_ for _ in range(2)] == [3, 0]


def test_command_lists_experiments_and_accepts_an_npz_file(tmp_path, capsys):
    assert main(["paper"]) == 0
    listing = capsys.readouterr().out
    assert all(name in listing for name in EXPERIMENTS)
    arrays = {name: array for name, array in asdict(load_task("digits")).items() if "related" not in name}
    np.savez(tmp_path / "mine.npz", **arrays)
    options = ["--scale", "smoke", "--data", str(tmp_path / "mine.npz"), "--out", str(tmp_path)]
    assert main(["paper", "source-size", *options]) == 0
    assert main(["paper", "similarity", *options]) == 1 and "X_related" in capsys.readouterr().err


def test_time_estimate_is_printed_first_and_experiments_share_runs(tmp_path, capsys):
    results = run_experiments(["freezing", "freezing-wise"], replace(TINY_SCALE, backbone="resnet18"), out=tmp_path)
    assert capsys.readouterr().out.startswith("At the scale 'custom' this takes under a minute")
    assert [result.curve.n_runs_trained_ for result in results.values()] == [6, 0]


def test_time_estimate_counts_runs_that_differ_only_in_epochs_once(tmp_path, monkeypatch, capsys):
    def get_scale(scale_name, name, backbone):
        return replace(TINY_SCALE, epochs=2 if name == "freezing" else 1)

    monkeypatch.setattr("skdd.paper._runner.scale_for", get_scale)
    monkeypatch.setattr("skdd.paper._design._measure_seconds_per_image", lambda *_: 86400.0)
    estimates = []
    for names in (["freezing"], ["freezing", "freezing-wise"]):
        results = run_experiments(names, "smoke", backbone="resnet18", out=tmp_path)
        estimates.append(capsys.readouterr().out.splitlines()[0])
    assert results["freezing-wise"].curve.n_runs_trained_ == 0 and estimates[0] == estimates[1]


@pytest.mark.parametrize(
    ("gpus", "task", "expected"),
    [([], None, "digits"), ([], "own", "cpu"), ([0], "own", "short"), ([0], "digits", "digits")],
)
def test_default_scale_depends_on_gpus_and_task(gpus, task, expected, tmp_path, monkeypatch):
    monkeypatch.setattr("skdd.paper._experiments.list_usable_gpus", lambda: gpus)
    monkeypatch.setitem(SCALES, expected, replace(TINY_SCALE, backbone="resnet18"))
    task = load_task("digits") if task == "own" else task
    result = run_experiment("similarity" if task is None else "freezing", task=task, out=tmp_path)
    assert result.folder.name.endswith(expected)


def test_refine_adds_a_freeze_level_at_the_threshold(tmp_path):
    scale = replace(TINY_SCALE, refine=1, epochs=25, lr=5e-3, augment=None, width_share=1 / 16, backbone="resnet18")
    result = run_experiment("freezing-wise", scale, out=tmp_path, verbose=False)
    assert len(set(result.curve.results_["freeze_level"]) - set(range(6))) == 1
    assert "source, transfer, width 4: training error" in result.protocol[0] and "trained for" in result.protocol[1]


@pytest.mark.parametrize(("name", "sizes"), [("target-size", {40, 160}), ("source-size", {40}), ("similarity", {160})])
def test_verdict_only_skips_clean_labels_and_unused_target_sizes(name, sizes, tmp_path):
    scale = replace(SCALES["smoke"], verdict_only=True, epochs=1, source_epochs=1, target_sizes=(40, 80, 160))
    results = run_experiment(name, scale, out=tmp_path, verbose=False).curve.results_
    assert set(results["train_size"]) == sizes
    assert set(results["label_noise"]) == {0.2}


def test_scale_limits_the_image_size(digits, tmp_path):
    X, y = digits[0][:40].repeat(2, axis=1).repeat(2, axis=2), digits[1][:40]

    def count_parameters(image_size):
        options = {"task": Task(*[X, y] * 3), "backbone": "vit", "out": tmp_path, "verbose": False}
        result = run_experiment("source-size", replace(TINY_SCALE, side=image_size), **options)
        return result.curve.results_["n_trainable_params"][0]

    # The ViT has a position embedding for each patch.
    assert count_parameters(32) == count_parameters(None) == count_parameters(8) + 12 * TINY_SCALE.compute_width("vit")


def test_missing_related_source_raises_before_any_training(tmp_path, epochs_trained):
    task = replace(load_task("digits"), X_related=None, y_related=None)
    with pytest.raises(ValueError, match="second source"):
        run_experiments(["freezing", "similarity"], TINY_SCALE, task=task, out=tmp_path)
    assert not epochs_trained


def test_full_scale_matches_the_papers_protocol():
    assert SCALES["full"].departures() == []
    sources = [source_estimator("resnet18", classes) for classes in (10, 40)]
    actual = [(source.lr, source.epochs, source.batch_size, source.width) for source in sources]
    assert actual == [(1e-4, 4000, 128, 64), (5e-5, 4000, 128, 64)]


def make_curve(source="transfer", size=4000, level=0, peak=0.0, threshold=100, error=0.5, peak_epoch=None):
    """Return the results of three seeds, whose validation error has a peak of height `peak`."""
    epochs = np.unique(np.geomspace(1, 2000, 150).astype(int))
    peak_offsets = peak * np.exp(-(np.log(epochs / (peak_epoch or threshold)) ** 2) / 0.5)
    settings = {"source_weights": source, "width": 64, "freeze_level": level, "train_size": size, "label_noise": 0.2}
    errors = {"train_error": 0.01 ** (epochs / threshold), "val_error": error + 0.3 / epochs + peak_offsets}
    runs = pd.concat([pd.DataFrame(settings | {"repeat": seed, "epoch": epochs} | errors) for seed in range(3)])
    jitter = np.random.default_rng([size, level, threshold, len(source), round(100 * error)]).normal(0, 1e-3, len(runs))
    return runs.assign(val_error=runs["val_error"] + jitter)


def make_level_curves(errors, thresholds):
    return [make_curve(level=level, error=error, threshold=thresholds[level]) for level, error in enumerate(errors)]


UNREACHED_EPOCH = 10**6
SCRATCH_CURVES = [make_curve("scratch", 640, peak=0.03), make_curve("scratch", peak=0.03)]
VERDICT_CASES = [
    ("target-size", "reproduced", [*SCRATCH_CURVES, make_curve(size=640), make_curve(peak=0.03)]),
    ("target-size", "not reproduced", [*SCRATCH_CURVES, make_curve(size=640, peak=0.03), make_curve(peak=0.03)]),
    ("target-size", "not reproduced", [*SCRATCH_CURVES, make_curve(size=640), make_curve()]),
    ("target-size", "inconclusive", [*SCRATCH_CURVES, make_curve(size=640), make_curve(threshold=UNREACHED_EPOCH)]),
    ("source-size", "reproduced", [make_curve("900 source images"), make_curve("2000 source images", threshold=150)]),
    (
        "source-size",
        "not reproduced",
        [make_curve("900 source images"), make_curve("2000 source images", threshold=80)],
    ),
    ("source-size", "inconclusive", [make_curve(f"{n} source images", threshold=UNREACHED_EPOCH) for n in (900, 2000)]),
    (
        "source-size",
        "inconclusive",
        [make_curve("900 source images", threshold=UNREACHED_EPOCH), make_curve("2000 source images", threshold=1990)],
    ),
    ("freezing", "reproduced", [make_curve(peak=0.03), make_curve(level=5, threshold=UNREACHED_EPOCH)]),
    ("freezing", "not reproduced", [make_curve(peak=0.03), make_curve(level=5, peak=0.03)]),
    ("freezing", "inconclusive", [make_curve(), make_curve(level=5, threshold=UNREACHED_EPOCH)]),
    (
        "freezing",
        "inconclusive",
        [make_curve(peak=0.1, peak_epoch=30, threshold=1500), make_curve(level=5, threshold=UNREACHED_EPOCH)],
    ),
    ("freezing-wise", "reproduced", make_level_curves([0.5, 0.52, 0.54, 0.58, 0.5], [100] * 4 + [UNREACHED_EPOCH])),
    ("freezing-wise", "not reproduced", make_level_curves([0.5, 0.52, 0.54, 0.58, 0.6], [100] * 4 + [UNREACHED_EPOCH])),
    ("freezing-wise", "not reproduced", make_level_curves([0.5, 0.58, 0.54, 0.52, 0.5], [100] * 4 + [UNREACHED_EPOCH])),
    ("freezing-wise", "inconclusive", make_level_curves([0.5, 0.52, 0.54, 0.58, 0.6], [100] * 5)),
    ("similarity", "reproduced", [make_curve("more related", peak=0.06), make_curve("less related", error=0.51)]),
    # Near the peak the two errors do not differ significantly.
    ("similarity", "inconclusive", [make_curve("more related", peak=0.04), make_curve("less related", error=0.535)]),
    ("similarity", "not reproduced", [make_curve("more related", peak=0.04), make_curve("less related", error=0.6)]),
    (
        "similarity",
        "inconclusive",
        [make_curve("more related", peak=0.1, peak_epoch=30, threshold=1500), make_curve("less related")],
    ),
    ("similarity", "inconclusive", [make_curve("more related"), make_curve("less related", error=0.52)]),
]


@pytest.mark.parametrize(
    ("name", "outcome", "curves"), VERDICT_CASES, ids=[f"{name}: {outcome}" for name, outcome, _ in VERDICT_CASES]
)
def test_verdicts_on_synthetic_curves(name, outcome, curves):
    results = pd.concat(curves, ignore_index=True)
    assert EXPERIMENTS[name].judge(results, 4000).outcome == outcome
    assert EXPERIMENTS[name].judge(results[results["repeat"] < 2], 4000).outcome == "inconclusive"


def get_first_effect(name, *curves):
    return EXPERIMENTS[name].judge(pd.concat(curves, ignore_index=True), 4000).effects[0]


def test_effect_intervals_match_the_simulated_sizes():
    small, large = make_curve("900 source images"), make_curve("2000 source images", threshold=200)
    delay = get_first_effect("source-size", small, large)
    assert 1.8 < delay.low < 2 < delay.high < 2.3
    assert str(delay).endswith(f"times ({delay.low:.2f} to {delay.high:.2f})")
    # The baseline decreases, which lowers the measured height a little.
    peak = get_first_effect("freezing", make_curve(peak=0.05), make_curve(level=5, threshold=UNREACHED_EPOCH))
    assert 0.035 < peak.low < peak.size < peak.high < 0.05


def test_variance_between_seeds_widens_the_interval():
    more, less = make_curve("more related", peak=0.06), make_curve("less related", error=0.51)
    varied = more.assign(val_error=more["val_error"] + 0.04 * (more["repeat"] - 1))
    consistent, inconsistent = get_first_effect("similarity", more, less), get_first_effect("similarity", varied, less)
    assert inconsistent.size == pytest.approx(consistent.size) and inconsistent.low < 0 < consistent.low
    # Student's t for two degrees of freedom, and the sampling error of 4,000 test images.
    assert inconsistent.high - inconsistent.size == pytest.approx(
        np.hypot(4.303 * 0.04 / 3**0.5, 1.96 * 0.5 / 4000**0.5), 0.02
    )
