"""Searches and sweeps reuse each other's runs from one store, which keeps the manifest of every grid."""

import shutil
from pathlib import Path

import pandas as pd
import pytest
from formats.test_formats import make_transfer_classifier, run_level_sweep
from helpers import InterruptCallback, assert_same_table, make_classifier, run_sweep
from sklearn.tree import DecisionTreeClassifier
from skorch.callbacks import EarlyStopping

from skdd import DoubleDescentCurve, ThresholdSearch, list_grids, locate_threshold
from skdd._cli import main
from skdd._training import trainer

WIDTHS = [1, 2, 32, 64]
FORMATS = Path(__file__).parents[1] / "formats"


def make_mlp(epochs=25, **settings):
    return make_classifier("mlp", epochs=epochs, lr=0.01, **settings)


def run_search(estimator, rows, store, name="width", values=WIDTHS, **options):
    arguments = {"param_name": name, "param_range": values, "store": store, "verbose": False}
    return locate_threshold(estimator, *rows[:2], **arguments, **options)


@pytest.fixture(scope="module")
def uncached_results(rows):
    """A sweep and a search that ran without a store."""
    result = run_search(make_mlp(), rows, None)
    assert result.bracket == (2, 32) and result.results.query("width == 64")["epoch"].max() < 25
    return run_sweep(make_mlp(), {"width": WIDTHS}, rows), result


def test_sweep_resumes_the_runs_that_a_search_paused(uncached_results, rows, tmp_path, epochs_trained):
    result = run_search(make_mlp(), rows, tmp_path, X_val=rows[2], y_val=rows[3])
    curve = run_sweep(make_mlp(), {"width": WIDTHS}, rows, store=tmp_path)
    assert (result.n_runs_trained, curve.n_runs_trained_, len(epochs_trained)) == (4, 2, 4 * 25)
    assert_same_table(curve.results_, uncached_results[0].results_)


def test_sweep_does_not_reuse_runs_without_validation_data(uncached_results, rows, tmp_path, capsys):
    run_search(make_mlp(), rows, tmp_path)
    assert_same_table(
        run_sweep(make_mlp(), {"width": WIDTHS}, rows, store=tmp_path).results_, uncached_results[0].results_
    )
    assert "A search trained 4 of these runs without validation samples" in capsys.readouterr().err


@pytest.mark.parametrize(("epochs", "scoring"), [(25, None), (30, "f1_macro"), (4, None)])
def test_search_reuses_and_resumes_the_runs_of_a_sweep(
    epochs, scoring, uncached_results, rows, tmp_path, epochs_trained
):
    run_sweep(make_mlp(epochs), {"width": WIDTHS}, rows, store=tmp_path, scoring=scoring)
    epochs_trained.clear()
    result = run_search(make_mlp(), rows, tmp_path)
    assert len(epochs_trained) == (uncached_results[1].results["epoch"] > epochs).sum()
    assert_same_table(result.results, uncached_results[1].results)
    assert_same_table(ThresholdSearch.load(tmp_path).results, uncached_results[1].results)


def test_search_does_not_reuse_runs_that_may_depend_on_validation_data(rows, tmp_path):
    estimator = make_mlp(3, callbacks=[EarlyStopping("train_loss")])
    run_sweep(estimator, {"width": [1]}, rows, store=tmp_path)
    assert run_search(estimator, rows, tmp_path, values=[1]).n_runs_trained == 1
    run_sweep(DecisionTreeClassifier(), {"max_depth": [1]}, rows, store=tmp_path)
    assert run_search(DecisionTreeClassifier(), rows, tmp_path, "max_depth", [1]).n_runs_trained == 0


def test_interrupted_search_resumes(uncached_results, rows, tmp_path, monkeypatch, epochs_trained, capsys):
    monkeypatch.setattr(trainer, "SAVE_EVERY_SECONDS", 0)
    estimator = make_mlp(callbacks=[InterruptCallback()])
    for epoch in (3, 9):
        monkeypatch.setattr(InterruptCallback, "_epoch", epoch)
        with pytest.raises(KeyboardInterrupt):
            run_search(estimator, rows, tmp_path)
        assert main(["report", str(tmp_path)]) == 0 and "unfinished" in capsys.readouterr().out
        assert not hasattr(ThresholdSearch.load(tmp_path), "value")
    monkeypatch.setattr(InterruptCallback, "_epoch", None)
    result = run_search(estimator, rows, tmp_path)
    assert len(epochs_trained) == len(uncached_results[1].results) + 2
    assert_same_table(result.results, uncached_results[1].results)
    assert run_search(estimator, rows, tmp_path).n_runs_trained == 0 and len(list_grids(tmp_path)) == 1
    assert repr(ThresholdSearch.load(tmp_path)) == repr(result)


def test_load_and_report_show_every_grid(rows, tmp_path, capsys):
    tree = DecisionTreeClassifier()
    first = run_sweep(tree, {"max_depth": [1, 2, 9]}, rows, store=tmp_path)
    second = run_sweep(tree, {"max_leaf_nodes": [2, 3, 40]}, rows, store=tmp_path, refine=2)
    run_sweep(tree, {"max_depth": [1, 2, 9]}, rows, store=tmp_path)
    result = run_search(tree, rows, tmp_path, "max_depth", range(1, 20))
    grids = list_grids(tmp_path)
    assert grids["kind"].tolist() == ["sweep", "sweep", "search"] and grids["runs"].tolist() == [3, 5, result.n_runs]
    assert grids["values"][0] == "max_depth=1, 2, 9"
    for number, curve in ((None, first), (1, first), (2, second)):
        pd.testing.assert_frame_equal(DoubleDescentCurve.load(tmp_path, number).results_, curve.results_)
    pd.testing.assert_frame_equal(ThresholdSearch.load(tmp_path, 3).table, result.table)
    for number, message in ((3, "Load it with ThresholdSearch.load"), (4, "from 1 to 3")):
        with pytest.raises(ValueError, match=message):
            DoubleDescentCurve.load(tmp_path, number)

    assert main(["report", str(tmp_path)]) == 0
    stdout = capsys.readouterr().out
    assert repr(result) in stdout and "holds 3 grids" in stdout
    assert main(["report", str(tmp_path), "--grid", "all"]) == 0
    stdout = capsys.readouterr().out
    assert all(repr(report) in stdout for report in (first.summary(), second.summary(), result))
    assert {path.parent.name for path in tmp_path.glob("plots/**/*.png")} == {"plots", "grid-1", "grid-2", "grid-3"}


def test_corrupt_manifest_does_not_affect_other_grids(rows, tmp_path):
    for depth in (1, 2):
        run_sweep(DecisionTreeClassifier(), {"max_depth": [depth]}, rows, store=tmp_path)
        if depth == 1:
            next(tmp_path.glob("grids/*")).write_text("{")
    assert list_grids(tmp_path)["values"].tolist() == ["max_depth=2"]
    (tmp_path / "sweep.json").write_text("[")
    assert DoubleDescentCurve.load(tmp_path).results_["max_depth"].tolist() == [2]


@pytest.mark.parametrize("store_name", ["1/store", "1/assorted", "2/assorted"])
def test_manifest_of_an_earlier_format_version_is_preserved(store_name, rows, tmp_path):
    shutil.copytree(FORMATS / store_name, tmp_path, dirs_exist_ok=True)
    expected = DoubleDescentCurve.load(tmp_path).results_
    assert len(list_grids(tmp_path)) == 1 and len(expected)
    run_sweep(DecisionTreeClassifier(), {}, rows, store=tmp_path)
    # This moves the runs of 1/store to their current keys.
    run_level_sweep(make_transfer_classifier(3), tmp_path)
    assert len(list_grids(tmp_path)) == 3
    pd.testing.assert_frame_equal(DoubleDescentCurve.load(tmp_path, 1).results_[expected.columns], expected)


def test_repeated_grid_of_format_version_1_is_listed_once(tmp_path):
    shutil.copytree(FORMATS / "1/store", tmp_path, dirs_exist_ok=True)
    run_level_sweep(make_transfer_classifier(2), tmp_path)
    assert len(list_grids(tmp_path)) == 1
