"""The examples in the README and the docs run, with the documented results. A page's blocks share a namespace."""

import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from helpers import call_before_each_epoch
from PIL import Image

from skdd import TransferClassifier

ROOT = Path(__file__).parents[1]
CODE_BLOCK_PATTERN = re.compile(r"(<!-- not run -->\n)?```python\n(.*?)```", re.DOTALL)
PAGES = [
    page
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    if CODE_BLOCK_PATTERN.search(page.read_text())
]


def run_page(page):
    """Execute a page's Python blocks and return their namespace. A block marked "not run" is only compiled."""
    namespace = {"__name__": "__main__"}
    for skip_marker, code in CODE_BLOCK_PATTERN.findall(page.read_text()):
        compiled = compile(code, page.name, "exec")
        if not skip_marker:
            exec(compiled, namespace)
    return SimpleNamespace(**namespace)


def check_readme(namespace, stdout):
    assert namespace.curve.n_runs_finished_ > 6 and repr(namespace.curve.summary("freeze_level")) in stdout
    assert TransferClassifier.load("model.safetensors").classes_.tolist() == ["cats", "dogs"]
    with call_before_each_epoch(lambda run: pytest.fail("A rerun must train nothing.")):
        rerun = run_page(ROOT / "README.md")
    assert (
        rerun.curve.results_.equals(namespace.curve.results_) and rerun.best.best_params_ == namespace.best.best_params_
    )


def check_estimator(namespace, stdout):
    assert re.search(r"layer2 .* True +True\n.*layer3 .* True +False\n", stdout)
    assert namespace.search.cv_results_["mean_test_score"].shape == (2,)
    assert namespace.loaded.freeze_level == 3 and len(namespace.loaded.history_) == 10
    assert len(list(Path("checkpoints").iterdir())) == 1
    assert namespace.model.history_["f1"].between(0.2, 1).all()
    assert len(namespace.features) == len(namespace.task.X_test)


def check_capacity(namespace, stdout):
    counts = [int(count) for count in re.findall(r"} (\d+)\n", stdout)]
    assert counts[0] < counts[1] < counts[2] < counts[3]
    assert namespace.measured.history_["epoch"].tolist() == [2, 4] and "head_norm" in stdout


def check_exporting(namespace, stdout):
    assert namespace.classes == namespace.model.classes_.tolist() and namespace.probabilities.shape == (5, 5)


def check_sweeps(namespace, stdout):
    # Three freeze levels and the from-scratch baseline, at two training sizes, with three repeats.
    assert namespace.curve.n_runs_trained_ == 24 and len(namespace.curve.best_) == 2
    assert repr(namespace.curve.summary()) in stdout
    assert "f1_macro" in namespace.scored.best_ and "validation loss" in stdout
    assert Path("map.pdf").read_bytes().startswith(b"%PDF")


def check_search(namespace, stdout):
    assert namespace.found.outside is None and repr(namespace.found) in stdout and namespace.found.n_runs < 8
    assert namespace.sizes.table["freeze_level"].tolist() == [4.75, 5] and Image.open("boundary.png").width > 300
    assert namespace.sizes.table["threshold"][0] > namespace.sizes.table["threshold"].fillna(0)[1]


def check_verdicts(namespace, stdout):
    verdict = namespace.summarize(namespace.table).iloc[0]
    assert verdict["shape"] == "double_descent" and 80 < verdict["peak"] < 130 and "Double descent" in stdout


def check_comparing(namespace, stdout):
    comparison = namespace.comparison
    assert comparison["significant"].tolist() == [False, True, True]
    assert comparison["difference"][1:].tolist() == pytest.approx([30, 30], abs=3)


def check_logs(namespace, stdout):
    assert namespace.log["epoch"].tolist() == [1, 2, 3, 4] and namespace.log["val_error"].tolist() == pytest.approx(
        [0.42, 0.29, 0.26, 0.27]
    )
    assert "run=mine" in stdout


def check_commands(namespace, stdout):
    assert TransferClassifier.load("model.safetensors").classes_.tolist() == ["cats", "dogs"]
    assert Image.open("model.png").width > 300 and "Chosen:" in stdout


def check_choosing(namespace, stdout):
    loaded = TransferClassifier.load("model.safetensors")
    np.testing.assert_array_equal(loaded.predict(namespace.task.X_test), namespace.model.predict(namespace.task.X_test))
    assert namespace.model.summary() in stdout and Path("runs/features").is_dir() and Path("choice.png").exists()
    assert namespace.own.results_["freeze_level"].unique().tolist() == [5, 4, 0, 2]


def check_auditing(namespace, stdout):
    assert [group.tolist() for group in namespace.model.duplicates_] == [[198, 199]]
    assert (namespace.model.label_issues_["index"][:10] < 10).sum() >= 8 and Path("label-issues.png").exists()


def check_evaluating(namespace, stdout):
    accuracy = namespace.model.score(namespace.task.X_test, namespace.task.y_test)
    assert f"{accuracy:.3f} (95% interval" in stdout and Image.open("evaluation.png").width > 300
    assert len(namespace.errors) == round((1 - accuracy) * len(namespace.task.y_test))


def check_updating(namespace, stdout):
    old, new = (TransferClassifier.load(f"{name}.safetensors") for name in ("old", "new"))
    assert len(old.classes_) + 1 == len(new.classes_) == len(namespace.updated.classes_)
    assert namespace.loaded.history_["epoch"].max() == new.epochs + 4


def check_models(namespace, stdout):
    np.testing.assert_array_equal(
        namespace.loaded.predict_proba(namespace.task.X), namespace.model.predict_proba(namespace.task.X)
    )
    assert namespace.teacher["2.weight"].equal(namespace.loaded.weights_["2.weight"])


def check_paper(namespace, stdout):
    results = pd.read_csv("skdd-paper/similarity_resnet18_digits_custom/results.csv")
    assert set(results["label_noise"]) == {0.4} and set(results["repeat"]) == {0, 1} and results["epoch"].max() == 2
    assert "Inconclusive" in stdout


# The check of each page, by the page's file name.
CHECKS = {
    check.__name__.removeprefix("check_"): check
    for check in (
        check_readme,
        check_auditing,
        check_estimator,
        check_capacity,
        check_exporting,
        check_sweeps,
        check_search,
        check_verdicts,
        check_comparing,
        check_logs,
        check_commands,
        check_choosing,
        check_evaluating,
        check_updating,
        check_models,
        check_paper,
    )
}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_examples_run_and_match_the_text(page, tmp_path, monkeypatch, photo_directory, capsys):
    monkeypatch.chdir(tmp_path)
    if "import onnxruntime" in page.read_text():
        pytest.importorskip("onnxruntime")
    namespace = run_page(page)
    if not all(skip_marker for skip_marker, _ in CODE_BLOCK_PATTERN.findall(page.read_text())):
        CHECKS[page.stem.lower().replace("-", "_")](namespace, capsys.readouterr().out)


@pytest.fixture
def photo_directory(tmp_path):
    """Writes five JPEG files of two classes to `tmp_path / "photos"`, which the examples read."""
    rng = np.random.default_rng(0)
    for i in range(5):
        directory = tmp_path / "photos" / ("cats", "dogs")[i % 2]
        directory.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(40 + i, 50, 3), dtype=np.uint8)).save(directory / f"{i}.jpg")
