"""Sweeps and threshold searches: expanding a grid into runs, training them on workers, and storing the results."""

from skdd._storage.store import Store as Store
from skdd.sweep._curve import DoubleDescentCurve, double_descent_curve
from skdd.sweep._evaluation import evaluate_plan as evaluate_plan
from skdd.sweep._grid import Candidate as Candidate
from skdd.sweep._grid import expand_grid as expand_grid
from skdd.sweep._inspection import SweepRun
from skdd.sweep._plan import Plan as Plan
from skdd.sweep._refit import select_refit_callbacks as select_refit_callbacks
from skdd.sweep._report import report_store, write_report
from skdd.sweep._results import list_grids
from skdd.sweep._scorers import LogitScorer as LogitScorer
from skdd.sweep._scorers import compute_score as compute_score
from skdd.sweep._scorers import find_positive_label as find_positive_label
from skdd.sweep._scorers import resolve_scorers as resolve_scorers
from skdd.sweep._splits import make_selection_splits as make_selection_splits
from skdd.sweep._threshold_search import ThresholdSearch, locate_threshold
from skdd.sweep._workers import Workers as Workers

__all__ = [
    "DoubleDescentCurve",
    "SweepRun",
    "ThresholdSearch",
    "double_descent_curve",
    "list_grids",
    "locate_threshold",
    "report_store",
    "write_report",
]
