"""Statistical checks of the paper's claims against a sweep's results table.

Each ``check_*`` function takes the table and the number of test samples, and returns a `Verdict`. Runs with the same
seed share their samples, so effects are paired differences.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from skdd.analysis import interpolation_threshold, summarize

# Whether one condition of a claim holds. None is inconclusive, as when there is no peak for transfer to remove.
_Condition = bool | None

# Labels in the column "source_weights".
SCRATCH, TRANSFER, LESS_RELATED, MORE_RELATED = "scratch", "transfer", "less related", "more related"
MIN_SEED_COUNT = 3
# A second descent may need this multiple of the threshold's epochs to appear.
SECOND_DESCENT_EPOCH_RATIO = 5
_CURVE_KEYS = ("source_weights", "width", "freeze_level", "train_size", "label_noise")
# Errors are averaged over logarithmic bins of epochs, whose edges are this factor apart.
_EPOCH_BIN_RATIO = 1.25
# The smallest ratio of two thresholds that counts as a delay.
_MIN_DELAY_RATIO = 1.1
# The window around a peak extends by this factor of epochs in both directions.
_PEAK_WINDOW_RATIO = 1.5


@dataclass(frozen=True)
class Effect:
    """A measured difference, with its 95% interval.

    Attributes
    ----------
    name : str
        What is compared.
    size, low, high : float
        The estimate and the bounds of its interval. With one seed the interval is infinite.
    is_ratio : bool
        Whether the values are ratios. Otherwise they are differences of error rates.
    """

    name: str
    size: float
    low: float
    high: float
    is_ratio: bool = False

    def __str__(self) -> str:
        format_spec, factor, unit = (".2f", 1, "times") if self.is_ratio else (".1f", 100, "points")
        size, low, high = (format(factor * value, format_spec) for value in (self.size, self.low, self.high))
        return f"{self.name}: {size} {unit}" + (f" ({low} to {high})" if np.isfinite(self.high) else "")


@dataclass(frozen=True)
class Verdict:
    """The result of checking one claim.

    Attributes
    ----------
    outcome : {"reproduced", "not reproduced", "inconclusive"}
        Reproduced if every part of the claim holds, and not reproduced if any part is contradicted. With fewer than
        three seeds it is inconclusive.
    evidence : tuple of str
        A description of each curve's threshold and peak.
    effects : tuple of Effect
        The differences that the claim is about.
    """

    outcome: str
    evidence: tuple[str, ...]
    effects: tuple[Effect, ...] = ()

    def __str__(self) -> str:
        return "\n".join([self.outcome.capitalize() + ".", *(f"- {line}" for line in (*self.effects, *self.evidence))])


def check_target_size(results: pd.DataFrame, n_val: int) -> Verdict:
    """Check that transfer peaks only on the largest target, while training from scratch also peaks on the smallest."""
    curves = summarize_curves(results, n_val).set_index(["source_weights", "train_size"])
    min_size, max_size = results["train_size"].min(), results["train_size"].max()
    keys = (TRANSFER, min_size), (TRANSFER, max_size), (SCRATCH, min_size)
    small, large, scratch = (curves.loc[key] for key in keys)
    small_runs, large_runs, scratch_runs = (
        select_runs(results, source_weights=source, train_size=size) for source, size in keys
    )
    size_name = f"peak on {max_size} samples, less that on {min_size}"
    scratch_name = f"peak from scratch, less that of transfer, on {min_size} samples"
    size_effect = _compare_peak_heights(size_name, large_runs, small_runs, n_val)
    scratch_effect = _compare_peak_heights(scratch_name, scratch_runs, small_runs, n_val)
    has_sufficient_epochs = large["threshold"] * SECOND_DESCENT_EPOCH_RATIO <= results["epoch"].max()
    conditions = [
        False if has_sufficient_epochs and not _has_peak(large) else _is_peak_removed(small, large, size_effect),
        _is_peak_removed(small, scratch, scratch_effect),
    ]
    evidence = [f"{source}, {size} samples: {_describe_curve(curve)}" for (source, size), curve in curves.iterrows()]
    return _make_verdict(results, conditions, [size_effect, scratch_effect], evidence)


def check_source_size(results: pd.DataFrame, n_val: int) -> Verdict:
    """Check that the largest source interpolates later than the smallest, at every width.

    Only the smallest target is used, because the paper finds the delay consistently only on small targets.
    """
    curves, size = summarize_curves(results, n_val), results["train_size"].min()
    sources = sorted(set(results["source_weights"]) - {SCRATCH}, key=lambda label: int(label.split()[0]))
    conditions: list[_Condition] = []
    effects = []
    for width in sorted(set(results["width"])):
        large_runs, small_runs = (
            select_runs(results, source_weights=sources[i], width=width, train_size=size) for i in (-1, 0)
        )
        name = f"threshold with {sources[-1]}, over that with {sources[0]}, at width {width}"
        if (delay := _compare_thresholds(name, large_runs, small_runs)) is None:
            conditions.append(None)
        else:
            conditions.append(True if delay.low > 1 else False if delay.high < _MIN_DELAY_RATIO else None)
            effects.append(delay)
    evidence = [
        f"width {curve['width']}, {curve['train_size']} samples, {curve['source_weights']}: {_describe_curve(curve)}"
        for _, curve in curves.sort_values(["width", "train_size"]).iterrows()
    ]
    return _make_verdict(results, conditions, effects, evidence)


def check_freezing(results: pd.DataFrame, n_val: int) -> Verdict:
    """Check that the top freeze level removes the epoch-wise peak, on the largest target.

    The reference is the lowest level that has a peak. Choosing the highest peak would bias the comparison.
    """
    runs = select_runs(results, train_size=results["train_size"].max())
    curves = [curve for _, curve in summarize_curves(runs, n_val).sort_values("freeze_level").iterrows()]
    reference, top = next(filter(_has_peak, curves[:-1]), curves[0]), curves[-1]
    levels = reference["freeze_level"], top["freeze_level"]
    reference_runs, top_runs = (select_runs(runs, freeze_level=level) for level in levels)
    name = f"peak at level {levels[0]:g}, less that at level {levels[1]:g}"
    effect = _compare_peak_heights(name, reference_runs, top_runs, n_val)
    evidence = [
        f"level {curve['freeze_level']:g}, {curve['train_size']} samples: {_describe_curve(curve)}" for curve in curves
    ]
    return _make_verdict(results, [_is_peak_removed(top, reference, effect)], [effect], evidence)


def check_freezing_wise(results: pd.DataFrame, n_val: int) -> Verdict:
    """Check that, for some target size, the last epoch's error peaks within one freeze level of the threshold.

    A size whose levels do not cross the threshold counts neither for nor against the claim.
    """
    conditions, effects, evidence, top_level = [], [], [], results["freeze_level"].max()
    for _, curve in summarize_curves(results, n_val, "freeze_level").iterrows():
        size, threshold = curve["train_size"], curve["threshold"]
        last_rows = select_runs(results, train_size=size, epoch=curve["epoch"])
        errors = last_rows.groupby("freeze_level")["val_error"].mean()
        errors_text = ", ".join(f"{level:g}: {error:.3f}" for level, error in errors.items())
        description = _describe_curve(curve, "level")
        evidence.append(f"{size} samples, epoch {curve['epoch']}: {description}; errors at {errors_text}")
        if not threshold < top_level:
            continue
        has_peak = _has_peak(curve) and bool(abs(curve["peak"] - threshold) <= 1)
        conditions.append(None if curve["shape"] == "inconclusive" else has_peak)
        if conditions[-1]:
            name = f"peak at level {curve['peak']:g}, on {size} samples"
            effects.append(Effect(name, curve["height"], curve["height_low"], curve["height_high"]))
            continue
        # A peak must exceed the errors at both end levels, so report the difference from the higher one.
        end_level = errors.iloc[[0, -1]].idxmax()
        threshold_rows, end_rows = (select_runs(last_rows, freeze_level=level) for level in (threshold, end_level))
        name = f"error at the threshold, level {threshold:g}, less that at level {end_level:g}, on {size} samples"
        effects.append(_compare_errors(name, threshold_rows, end_rows, n_val))
    return _make_verdict(results, [_is_any_true(conditions)], effects, evidence)


def check_similarity(results: pd.DataFrame, n_val: int) -> Verdict:
    """Check that, for some target size, the less related source has a significantly lower error near a peak.

    The paper also allows for a tie, but a difference that is not significant is no evidence of one.
    """
    conditions, effects, evidence = [], [], []
    for size, size_curves in summarize_curves(results, n_val).groupby("train_size"):
        curves = size_curves.set_index("source_weights").loc[[MORE_RELATED, LESS_RELATED]]
        evidence += [f"{source}, {size} samples: {_describe_curve(curve)}" for source, curve in curves.iterrows()]
        peaks = curves.loc[curves["shape"] == "double_descent", "peak"]
        # Without a peak, the difference is reported at the threshold and does not count toward the verdict.
        for epoch in pd.concat([peaks, curves["threshold"].dropna()]).head(1):
            window = results[results["epoch"].between(epoch / _PEAK_WINDOW_RATIO, epoch * _PEAK_WINDOW_RATIO)]
            more_rows, less_rows = (
                select_runs(window, source_weights=source, train_size=size) for source in curves.index
            )
            name = f"error from the more related source, less the other's, near epoch {epoch:g}, on {size} samples"
            effects.append(effect := _compare_errors(name, more_rows, less_rows, n_val))
            if len(peaks):
                conditions.append(True if effect.low > 0 else False if effect.high < 0 else None)
    return _make_verdict(results, [_is_any_true(conditions)], effects, evidence)


def select_runs(results: pd.DataFrame, **settings: Any) -> pd.DataFrame:
    """Return the rows that match `settings`, at the highest label noise."""
    required = settings | {"label_noise": results["label_noise"].max()}
    return results[pd.concat([results[key] == value for key, value in required.items()], axis=1).all(axis=1)]


def summarize_curves(results: pd.DataFrame, n_val: int, along: str = "epoch") -> pd.DataFrame:
    """Return a row for each curve at the highest label noise, with its shape, threshold and peak."""
    keys = [key for key in _CURVE_KEYS if key in results]
    return pd.DataFrame(summarize(select_runs(results), along, by=keys, n_val=n_val))


def _make_verdict(
    results: pd.DataFrame, conditions: list[_Condition], effects: list[Effect], evidence: list[str]
) -> Verdict:
    """Return the verdict on a claim that requires all of `conditions`."""
    if (seed_count := results["repeat"].nunique()) < MIN_SEED_COUNT:
        conditions = [None]
        evidence = [f"a verdict needs {MIN_SEED_COUNT} seeds, and this has {seed_count}", *evidence]
    outcome = "not reproduced" if False in conditions else "inconclusive" if None in conditions else "reproduced"
    return Verdict(outcome, tuple(evidence), tuple(effects))


def _is_any_true(conditions: Iterable[_Condition]) -> _Condition:
    """Return the three-valued OR of `conditions`, or None if there are none."""
    values = set(conditions)
    return True if True in values else False if values == {False} else None


def _has_peak(curve: pd.Series) -> bool:
    return bool(curve["shape"] == "double_descent")


def _is_peak_removed(curve: pd.Series, reference: pd.Series, height_difference: Effect) -> _Condition:
    """Return whether `curve` lacks the peak of `reference`. True also requires a significant `height_difference`."""
    if curve["shape"] == "inconclusive":
        return None
    return False if _has_peak(curve) else True if _has_peak(reference) and height_difference.low > 0 else None


def _describe_curve(curve: pd.Series, unit: str = "epoch") -> str:
    threshold = curve["threshold"]
    threshold_text = "never interpolates" if pd.isna(threshold) else f"interpolates at {unit} {threshold:g}"
    if pd.notna(curve["peak"]):
        kinds = {"double_descent": "peak", "inconclusive": "a possible peak, which is not significant,"}
        kind = kinds.get(curve["shape"], "only a bump, away from the threshold,")
        return f"{threshold_text}, {kind} of {100 * curve['height']:.1f} points at {unit} {curve['peak']:g}"
    rise_text = f"rises {100 * curve['height']:.1f} points with no second descent"
    return f"{threshold_text}, {rise_text if curve['shape'] == 'overfitting' else 'no peak'}"


def _compare_errors(name: str, first: pd.DataFrame, second: pd.DataFrame, n_val: int) -> Effect:
    """Estimate the validation error of `first` minus that of `second`."""
    first_errors, second_errors = (rows.groupby("repeat")["val_error"].mean() for rows in (first, second))
    mean_error = (first_errors.mean() + second_errors.mean()) / 2
    # All seeds share one test set, so its sampling error does not average out.
    return _estimate_effect(name, first_errors - second_errors, np.sqrt(mean_error * (1 - mean_error) / n_val))


def _compare_peak_heights(name: str, first: pd.DataFrame, second: pd.DataFrame, n_val: int) -> Effect:
    """Estimate the peak height of `first` minus that of `second`, whether or not either peak is significant."""
    first_heights, second_heights = (
        rows.groupby("repeat")[["epoch", "val_error"]].apply(_compute_peak_height) for rows in (first, second)
    )
    return _estimate_effect(name, first_heights - second_heights, 1 / n_val)


def _compute_peak_height(run: pd.DataFrame) -> float:
    """Return the largest amount by which the binned validation error both rises and then falls."""
    errors = run["val_error"].groupby(np.log(run["epoch"]) // np.log(_EPOCH_BIN_RATIO)).mean()
    return float((errors - np.maximum(errors.cummin(), errors[::-1].cummin()[::-1])).max())


def _compare_thresholds(name: str, first: pd.DataFrame, second: pd.DataFrame) -> Effect | None:
    """Estimate the threshold epoch of `first` divided by that of `second`. Return None if a run never interpolates."""
    first_thresholds, second_thresholds = (
        pd.Series({seed: _find_threshold(run) for seed, run in rows.groupby("repeat")}) for rows in (first, second)
    )
    if first_thresholds.hasnans or second_thresholds.hasnans:
        return None
    # A threshold's resolution is the step between two evaluated epochs.
    log_epochs = np.log(np.unique(second["epoch"]))
    log_threshold = np.log(second_thresholds.mean())
    log_step = np.interp(log_threshold, log_epochs, np.gradient(log_epochs)) if len(log_epochs) > 1 else np.inf
    log_ratio = _estimate_effect(name, np.log(first_thresholds / second_thresholds), log_step / np.sqrt(6))
    size, low, high = np.exp([log_ratio.size, log_ratio.low, log_ratio.high]).tolist()
    return Effect(name, size, low, high, is_ratio=True)


def _find_threshold(run: pd.DataFrame) -> float:
    """Return the epoch of the interpolation threshold, or NaN."""
    return interpolation_threshold(run["epoch"], run["train_error"]).value or np.nan


def _estimate_effect(name: str, differences: pd.Series, shared_error: float) -> Effect:
    """Return the mean of `differences`, one per seed, with Student's t interval.

    `shared_error` is an additional standard error that more seeds do not reduce.
    """
    count = len(differences)
    seed_margin = stats.t.ppf(0.975, count - 1) * differences.std() / np.sqrt(count) if count > 1 else np.inf
    size, margin = float(differences.mean()), float(np.hypot(seed_margin, 1.96 * shared_error))
    return Effect(name, size, size - margin, size + margin)
