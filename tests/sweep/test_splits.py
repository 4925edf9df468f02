"""No split has identical samples in both training and validation, and splitting copies no samples."""

import itertools
import shutil
import tracemalloc
import warnings

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from helpers import assert_same_table, make_classifier, run_sweep
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from sklearn.compose import make_column_transformer
from sklearn.dummy import DummyClassifier
from sklearn.feature_extraction import DictVectorizer
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.model_selection import KFold, StratifiedGroupKFold, StratifiedKFold
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from sklearn.tree import DecisionTreeClassifier
from skorch.callbacks import Callback

from skdd import DoubleDescentCurve, TransferClassifierCV, locate_threshold
from skdd._data.labels import read_labeled_dataset
from skdd._data.sample_source import ArraySource, select_samples
from skdd.sweep._splits import make_selection_splits, make_splits

GENERATOR = np.random.default_rng(0)
IMAGES, LABELS = GENERATOR.integers(256, size=(80, 4, 4), dtype=np.uint8), GENERATOR.permutation(80) % 2
FEATURES = GENERATOR.normal(size=(80, 16))
# Each sample occurs three times. The labels are random, so only a leak gives an error far below one half.
DUPLICATE_INDICES = GENERATOR.permutation(240) % 80
NEAREST_NEIGHBOR = KNeighborsClassifier(1)


def fit_curve(estimator, X, y, cv=None, **fit_params):
    return DoubleDescentCurve(estimator, {}, cv=cv, verbose=False, error_score="raise").fit(X, y, **fit_params)


def compute_final_error(curve):
    return curve.results_.groupby("split")["val_error"].last().mean()


def make_selector(**params):
    return TransferClassifierCV("mlp", **{"width": 8, "max_epochs": 1, "device": "cpu", "verbose": False} | params)


def write_images(directory, indices, suffixes=(".png",)):
    directory.mkdir(exist_ok=True)
    paths = [directory / f"{position}{suffixes[position % len(suffixes)]}" for position in range(len(indices))]
    for path, index in zip(paths, indices, strict=True):
        Image.fromarray(IMAGES[index]).save(path)
    return paths


def read_pixels(paths):
    return np.stack([np.array(Image.open(path)).ravel() for path in np.ravel(paths)])


def make_frame():
    return pd.DataFrame({"size": FEATURES[:, 0], "kind": pd.Categorical(list("abcd") * 20), "note": None}).iloc[
        DUPLICATE_INDICES
    ]


INPUT_FORMS = {
    "array": lambda _: (NEAREST_NEIGHBOR, FEATURES[DUPLICATE_INDICES]),
    "nested lists": lambda _: (NEAREST_NEIGHBOR, FEATURES[DUPLICATE_INDICES].tolist()),
    "one column": lambda _: (NEAREST_NEIGHBOR, DUPLICATE_INDICES[:, None]),
    "sparse": lambda _: (NEAREST_NEIGHBOR, scipy.sparse.csc_matrix(FEATURES * (FEATURES > 0.5))[DUPLICATE_INDICES]),
    "frame": lambda _: (
        make_pipeline(make_column_transformer((StandardScaler(), ["size"])), NEAREST_NEIGHBOR),
        make_frame(),
    ),
    "text": lambda _: (
        make_pipeline(CountVectorizer(), NEAREST_NEIGHBOR),
        [f"word{index}" for index in DUPLICATE_INDICES],
    ),
    "dicts": lambda _: (
        make_pipeline(DictVectorizer(), NEAREST_NEIGHBOR),
        [{"size": FEATURES[index, 0]} for index in DUPLICATE_INDICES],
    ),
    "paths": lambda path: (
        make_pipeline(FunctionTransformer(read_pixels), NEAREST_NEIGHBOR),
        write_images(path, DUPLICATE_INDICES),
    ),
    "column of paths": lambda path: (
        make_pipeline(FunctionTransformer(read_pixels), NEAREST_NEIGHBOR),
        pd.DataFrame({"path": list(map(str, write_images(path, DUPLICATE_INDICES)))}),
    ),
    "network": lambda _: (make_classifier("mlp", width=64, epochs=15, lr=1e-2), FEATURES[DUPLICATE_INDICES]),
    "two image formats": lambda path: (
        make_classifier("mlp", width=64, epochs=15, lr=1e-2),
        write_images(path, DUPLICATE_INDICES, (".png", ".bmp", ".tif")),
    ),
}


@pytest.mark.parametrize("form", INPUT_FORMS)
def test_duplicates_do_not_lower_the_validation_error(form, tmp_path):
    estimator, X = INPUT_FORMS[form](tmp_path)
    assert fit_curve(estimator, X, LABELS[DUPLICATE_INDICES]).n_val_ == 48
    assert compute_final_error(fit_curve(estimator, X, LABELS[DUPLICATE_INDICES], cv=2)) > 0.3


def test_duplicates_do_not_raise_the_selection_score_or_narrow_its_interval():
    model = make_selector(width=64, time_limit=0).fit(FEATURES[DUPLICATE_INDICES], LABELS[DUPLICATE_INDICES])
    (row,) = model.results_.query("chosen").itertuples()
    assert model.best_score_ < 0.7 and row.high - row.low > 0.2


@settings(max_examples=30)
@given(st.integers(0, 1000), st.sampled_from([None, 3, "selection"]), st.booleans())
def test_no_duplicate_or_group_is_in_both_training_and_validation(seed, cv, has_groups):
    """The labels are drawn for each copy, so identical samples have conflicting labels."""
    generator = np.random.default_rng(seed)
    sample_ids, y = pd.factorize(generator.integers(90, size=60))[0], generator.permutation(60) % 3
    groups = generator.integers(40, size=60) if has_groups else None
    data = read_labeled_dataset(sample_ids[:, None], y, None, None)
    arguments = groups, seed, sample_ids
    splits, message = (
        make_selection_splits(data, *arguments) if cv == "selection" else make_splits(data, cv, *arguments)
    )
    assert splits and not message
    for train, val in splits:
        assert sorted([*train, *val]) == list(range(60)) and not set(sample_ids[train]) & set(sample_ids[val])
        assert groups is None or not set(groups[train]) & set(groups[val])


@settings(max_examples=30)
@given(st.integers(0, 1000), st.booleans())
def test_selection_folds_match_scikit_learn_without_its_warning(seed, has_groups):
    generator = np.random.default_rng(seed)
    y = generator.permutation(np.repeat(["b", "c", "a"], [21, 14, 3]))
    groups = generator.permutation(38) // 2 if has_groups else None
    splitter = (StratifiedGroupKFold if has_groups else StratifiedKFold)(4, shuffle=True, random_state=seed)
    with pytest.warns(UserWarning, match="least populated"):
        expected = {tuple(val) for _, val in splitter.split(y, y, groups)}
    splits, _ = make_selection_splits(read_labeled_dataset(FEATURES[:38], y, None, None), groups, seed, np.arange(38))
    assert {tuple(val) for _, val in splits} == expected


@pytest.mark.parametrize("encoding", ["codes", "one-hot", "one column"])
def test_equal_rows_of_a_low_cardinality_table_are_independent(encoding):
    """The parity of a row cannot be predicted from other rows, so holding out all its copies would give 100% error."""
    X = np.array(list(itertools.product(range(2), repeat=3)))[DUPLICATE_INDICES % 8]
    y = X.sum(axis=1) % 2
    X = {"codes": X, "one-hot": OneHotEncoder().fit_transform(X), "one column": DUPLICATE_INDICES[:, None] % 8}[
        encoding
    ]
    assert compute_final_error(fit_curve(DecisionTreeClassifier(), X, y)) == 0
    assert fit_curve(DecisionTreeClassifier(), X[:200], y[:200], X_val=X[200:], y_val=y[200:]).n_val_ == 40


@pytest.mark.parametrize("estimator", [NEAREST_NEIGHBOR, make_classifier("mlp")])
def test_training_samples_in_x_val_are_reported_and_excluded(estimator, tmp_path):
    X, y, indices = FEATURES[:50].astype(np.float32), LABELS[:50], [50, 7, 51, 52, 3]
    X_val = FEATURES.astype(np.float32).astype(float)
    expected = run_sweep(estimator, {}, (X, y, X_val[50:53], LABELS[50:53]), store=tmp_path)
    with pytest.warns(UserWarning, match=r"2 validation .* X_val\[1\] = X\[7\], X_val\[4\] = X\[3\]") as records:
        curve = run_sweep(estimator, {}, (X, y, X_val[indices], LABELS[indices]), store=tmp_path)
    assert curve.n_val_ == 3 and curve.n_runs_trained_ == 0 and curve.results_.equals(expected.results_)
    assert "skdd" not in records[0].filename.split("/")[-3:]


def test_selection_reports_files_in_both_training_and_validation(tmp_path):
    paths, val_paths = write_images(tmp_path / "train", range(30)), write_images(tmp_path / "val", range(30, 40))
    shutil.copy(paths[4], val_paths[2])
    with pytest.warns(UserWarning, match="1 validation sample is identical"):
        model = make_selector().fit(paths, LABELS[:30], X_val=val_paths, y_val=LABELS[30:40])
    assert f"X_val[2] ({val_paths[2]}) = X[4] ({paths[4]})" in model.summary()
    assert model.confusion_.to_numpy().sum() == 9 and set(model.results_["n_held_out"]) == {9}


def test_duplicates_that_a_splitter_separates_are_reported_and_excluded():
    indices = [*range(39), 0]
    with pytest.warns(UserWarning, match=r"2 validation .* X\[0\] = X\[39\], X\[39\] = X\[0\]"):
        assert fit_curve(NEAREST_NEIGHBOR, FEATURES[indices], LABELS[indices], cv=KFold(2)).n_val_ == 38
    with pytest.raises(ValueError, match=r"In every fold.* X\[0\] is to X\[80\]"):
        fit_curve(NEAREST_NEIGHBOR, np.tile(FEATURES, (2, 1)), np.tile(LABELS, 2), cv=KFold(2))


def test_validating_on_training_samples_alone_gives_training_scores(capsys):
    assert fit_curve(NEAREST_NEIGHBOR, FEATURES, LABELS, X_val=FEATURES, y_val=LABELS).n_val_ == 80
    assert fit_curve(NEAREST_NEIGHBOR, FEATURES, LABELS, cv=[(np.arange(80), np.arange(80))]).n_val_ == 80
    assert capsys.readouterr().err.count("the scores are training scores") == 2
    with pytest.warns(UserWarning, match="the scores are training scores"):
        model = make_selector().fit(FEATURES, LABELS, X_val=FEATURES[40:], y_val=LABELS[40:])
    assert "the scores are training scores" in model.summary()


def test_a_search_excludes_the_same_samples_as_a_sweep(tmp_path):
    data, options = (FEATURES[:50], LABELS[:50], FEATURES[45:], LABELS[45:]), {"store": tmp_path}
    with pytest.warns(UserWarning, match="5 validation samples"):
        run_sweep(NEAREST_NEIGHBOR, {"n_neighbors": [1]}, data, **options)
    options |= {"X_val": data[2], "y_val": data[3], "param_name": "n_neighbors", "param_range": [1]}
    with pytest.warns(UserWarning, match="5 validation samples"):
        assert locate_threshold(NEAREST_NEIGHBOR, *data[:2], **options).n_runs_trained == 0


@pytest.mark.parametrize("estimator", [make_selector(), DoubleDescentCurve(DummyClassifier(), {})])
def test_too_few_distinct_samples_raise(estimator):
    with pytest.raises(ValueError, match="of the 20 samples in X, 2 are distinct"):
        estimator.fit(IMAGES[np.arange(20) % 2], np.arange(20) % 2)


def test_rare_classes_and_an_ungrouped_splitter_cause_no_warning():
    y, groups = np.minimum(np.arange(40), 29), np.arange(40) // 2
    with warnings.catch_warnings(action="error"):
        assert fit_curve(DummyClassifier(), FEATURES[:40], y, groups=groups).n_val_ > 0
        assert fit_curve(NEAREST_NEIGHBOR, FEATURES[:40], LABELS[:40], cv=KFold(2), groups=groups).n_val_ == 40
        assert make_selector().fit(FEATURES[:40], y).confusion_.loc[29].sum() > 0


@pytest.mark.parametrize("kind", ["sweep", "sweep with a callback", "selection", "overlap"])
def test_a_memory_map_is_not_copied(kind, tmp_path):
    X = np.lib.format.open_memmap(tmp_path / "X.npy", "w+", np.uint8, (4000, 64, 64, 3))
    X[:, 0] = np.random.default_rng(0).integers(256, size=(4000, 64, 3))
    X[1], y = X[0], np.arange(4000) % 2
    estimator = make_classifier(
        "mlp", epochs=1, width=2, normalize=None, callbacks=[Callback()] if "callback" in kind else None
    )
    model = DoubleDescentCurve(estimator, {}, verbose=False)
    model = (
        make_selector(width=2, augment=None, normalize=None, param_grid={"lr": [1e-3]})
        if kind == "selection"
        else model
    )
    model.fit(X[:40], y[:40])
    tracemalloc.start()
    try:
        if kind == "overlap":
            with pytest.warns(UserWarning, match="10 validation samples"):
                model.fit(X[:110], y[:110], X_val=X[100:], y_val=y[100:])
        else:
            model.fit(X, y)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    # Hashing the data for a store holds two chunks of 16 MiB, whatever its size.
    assert peak_bytes - 2**25 * (kind == "selection") < X.nbytes / 6


def test_index_view_and_copy_give_the_same_results():
    train, val = np.arange(0, 80, 2), np.arange(1, 80, 2)
    expected = run_sweep(make_classifier("mlp"), {}, (IMAGES[train], LABELS[train], IMAGES[val], LABELS[val]))
    assert_same_table(fit_curve(make_classifier("mlp"), IMAGES, LABELS, cv=[(train, val)]).results_, expected.results_)


def test_scoring_function_receives_an_ndarray():
    curve = DoubleDescentCurve(make_classifier("mlp"), {}, scoring=lambda estimator, X, y: float(type(X) is np.ndarray))
    assert curve.fit(FEATURES, LABELS).results_["score"].all()


@given(st.lists(st.integers(0, 79), min_size=2, max_size=9))
def test_index_view_and_copy_have_the_same_items_and_hash(indices):
    view, expected = select_samples(IMAGES, np.array(indices)), IMAGES[indices]
    for key in (1, slice(1, None), np.array([1, 0]), (0, 1), (slice(None), 2), ([0, 1], [1, 2]), ...):
        np.testing.assert_array_equal(view[key], expected[key], strict=True)
    assert (view.shape, view.nbytes, view.content_hash) == (
        expected.shape,
        expected.nbytes,
        ArraySource(expected).content_hash,
    )
    assert view.content_hash != ArraySource(expected + 1).content_hash
