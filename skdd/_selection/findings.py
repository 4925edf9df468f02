"""What a search finds in its data: suspect labels, duplicates, and whether to train without the suspects."""

import os
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from skdd._data.sample_source import to_sample_source
from skdd._selection.audit import audit_labels
from skdd._selection.baseline import Baseline
from skdd._selection.scores import Estimate
from skdd.sweep import Plan

#: The number of most suspect samples whose images a fitted search keeps.
MAX_SHEET_SIZE = 100


@dataclass(frozen=True)
class DataFindings:
    """The results of the audit, in the form of TransferClassifierCV's attributes."""

    label_issues: pd.DataFrame
    duplicates: list[np.ndarray]
    #: The indices into X of the samples that the model trains on.
    train_indices: np.ndarray
    #: The images of the first rows of `label_issues`. None for flat rows.
    images: np.ndarray | None
    #: The probe's score with and without the suspects, if that was compared.
    scores: tuple[Estimate, Estimate] | None

    def describe_labels(self) -> str:
        sample_count, issue_count = len(self.label_issues), int(self.label_issues["is_issue"].sum())
        if not issue_count:
            return "Labels: none looks wrong."
        verb = "looks" if issue_count == 1 else "look"
        text = f"Labels: {issue_count:,} of {sample_count:,} {verb} wrong ({issue_count / sample_count:.1%})."
        excluded_count = sample_count - len(self.train_indices)
        if self.scores is None:
            return text + f" {excluded_count:,} are left out of training." * (excluded_count > 0)
        scores = f"the probe scores {self.scores[1].score:.3f} without them, and {self.scores[0].score:.3f} with them"
        if excluded_count:
            return (
                f"{text} {excluded_count:,} are left out of training, which does better on held-out samples: {scores}."
            )
        return f"{text} They are trained on, since leaving them out shows no clear gain: {scores}."

    def describe_duplicates(self) -> str:
        if not self.duplicates:
            return ""
        sample_count, group_count = sum(map(len, self.duplicates)), len(self.duplicates)
        groups = "1 group" if group_count == 1 else f"{group_count:,} groups"
        return f"Duplicates: {sample_count:,} samples are copies of each other, in {groups}. No fold splits a group."


def audit_data(baseline: Baseline, exclude_issues: bool | str) -> tuple[DataFindings, Plan, list[np.ndarray]]:
    """Audit X. Return the findings, the plan to train on, and the probe's logits for each of its folds.

    Each fold's suspects are found among its training samples alone, so that no held-out label affects its own score.
    """
    plan, logits, y = baseline.plan, baseline.probe_logits, baseline.source_spec.y
    features, all_indices = baseline.timed_features[0].values, np.arange(len(y))
    audit = audit_labels(features, y, len(plan.classes), baseline.group_ids, plan.random_state)

    def remove_suspects(indices: np.ndarray) -> np.ndarray:
        subset_audit = (
            audit
            if np.array_equal(indices, all_indices)
            else audit_labels(
                features[indices], y[indices], len(plan.classes), baseline.group_ids[indices], plan.random_state
            )
        )
        is_issue = subset_audit.is_issue
        # Every class stays in training.
        return indices[~is_issue | ~np.isin(y[indices], y[indices[~is_issue]])]

    train_indices, scores = all_indices, None
    if exclude_issues and audit.is_issue.any():
        cleaned_plan = replace(plan, splits=[(remove_suspects(train), val) for train, val in plan.splits])
        cleaned_logits = baseline.compute_logits(cleaned_plan)
        full, cleaned = baseline.score_probe(logits), baseline.score_probe(cleaned_logits)
        scores = (full.estimate, cleaned.estimate) if exclude_issues == "auto" else None
        if scores is None or cleaned.is_better_than(full):
            plan, logits, train_indices = cleaned_plan, cleaned_logits, remove_suspects(all_indices)

    order = np.argsort(audit.quality, kind="stable")
    names = plan.classes if plan.data.class_names is None else plan.data.class_names
    table = pd.DataFrame(
        {
            "index": all_indices,
            "given_label": names[y],
            "predicted_label": names[audit.predicted],
            "label_quality": audit.quality,
            "is_issue": audit.is_issue,
        }
        | _get_path_column(plan.data.X)
    )
    X = to_sample_source(baseline.source_spec.samples.X)
    images = np.array(X.take(order[:MAX_SHEET_SIZE])) if len(X.shape) == 4 else None
    duplicates = _group_duplicates(plan.sample_ids[: len(y)])
    return (
        DataFindings(table.iloc[order].reset_index(drop=True), duplicates, train_indices, images, scores),
        plan,
        logits,
    )


def _get_path_column(X: Any) -> dict[str, list[str]]:
    are_paths = isinstance(X, list) and all(isinstance(sample, str | os.PathLike) for sample in X)
    return {"path": list(map(os.fspath, X))} if are_paths else {}


def _group_duplicates(sample_ids: np.ndarray) -> list[np.ndarray]:
    """Return the indices of each set of two or more samples with the same id, in order of first occurrence."""
    indices = np.flatnonzero(np.bincount(sample_ids)[sample_ids] > 1)
    return [group.to_numpy() for _, group in pd.Series(indices).groupby(sample_ids[indices], sort=False)]
