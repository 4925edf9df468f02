"""Displays in scikit-learn's style, from an estimator, a sweep or a table."""

from skdd.plot._common import get_figure_path as get_figure_path
from skdd.plot._common import remove_stale_figures as remove_stale_figures
from skdd.plot._common import save_figure as save_figure
from skdd.plot._contact_sheet import ContactSheetDisplay
from skdd.plot._curves import ErrorCurveDisplay
from skdd.plot._evaluation import EvaluationDisplay
from skdd.plot._map import ErrorMapDisplay
from skdd.plot._selection import SelectionDisplay
from skdd.plot._threshold import ThresholdDisplay

__all__ = [
    "ContactSheetDisplay",
    "ErrorCurveDisplay",
    "ErrorMapDisplay",
    "EvaluationDisplay",
    "SelectionDisplay",
    "ThresholdDisplay",
]
