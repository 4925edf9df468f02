"""Interpolation thresholds and double-descent verdicts, for curves and logs from any framework."""

# Names imported "as" themselves are for the rest of skdd, and are not public.
from skdd.analysis._columns import CHOSEN_FOR_SUFFIX as CHOSEN_FOR_SUFFIX
from skdd.analysis._columns import COUNT_COLUMN as COUNT_COLUMN
from skdd.analysis._columns import DATA_AXES as DATA_AXES
from skdd.analysis._columns import TIME_COLUMNS as TIME_COLUMNS
from skdd.analysis._columns import check_table as check_table
from skdd.analysis._columns import find_varying_keys as find_varying_keys
from skdd.analysis._columns import format_setting as format_setting
from skdd.analysis._columns import format_value as format_value
from skdd.analysis._columns import is_capacity_known as is_capacity_known
from skdd.analysis._columns import is_numeric as is_numeric
from skdd.analysis._columns import is_seed_column as is_seed_column
from skdd.analysis._columns import resolve_axis as resolve_axis
from skdd.analysis._columns import resolve_capacity as resolve_capacity
from skdd.analysis._columns import strip_step_prefix as strip_step_prefix
from skdd.analysis._comparison import compare_curves
from skdd.analysis._curves import Curve as Curve
from skdd.analysis._logs import read_log
from skdd.analysis._methods import METHOD_KEY as METHOD_KEY
from skdd.analysis._refinement import Levels as Levels
from skdd.analysis._refinement import round_freeze_level as round_freeze_level
from skdd.analysis._refinement import select_next_values as select_next_values
from skdd.analysis._reliability import CalibrationReport
from skdd.analysis._reliability import measure_calibration as measure_calibration
from skdd.analysis._scores import MIN_RELIABLE_COUNT as MIN_RELIABLE_COUNT
from skdd.analysis._scores import SIGNIFICANT_Z_SCORE as SIGNIFICANT_Z_SCORE
from skdd.analysis._scores import Z_95 as Z_95
from skdd.analysis._scores import Estimate as Estimate
from skdd.analysis._scores import compute_chance_accuracy as compute_chance_accuracy
from skdd.analysis._scores import compute_sample_weights as compute_sample_weights
from skdd.analysis._scores import count_class_groups as count_class_groups
from skdd.analysis._scores import describe_weakest_classes as describe_weakest_classes
from skdd.analysis._scores import estimate_accuracy as estimate_accuracy
from skdd.analysis._scores import estimate_loss as estimate_loss
from skdd.analysis._scores import format_names as format_names
from skdd.analysis._summary import Summary, summarize
from skdd.analysis._summary import format_epoch as format_epoch
from skdd.analysis._tables import AtEpoch as AtEpoch
from skdd.analysis._tables import best_settings
from skdd.analysis._tables import compute_final_train_error as compute_final_train_error
from skdd.analysis._tables import extract_curves as extract_curves
from skdd.analysis._threshold import INTERPOLATION_TOLERANCE as INTERPOLATION_TOLERANCE
from skdd.analysis._threshold import Threshold, interpolation_threshold
from skdd.analysis._verdict import DoubleDescent, find_double_descent
from skdd.analysis._verdict import classify_curve as classify_curve

__all__ = [
    "CalibrationReport",
    "DoubleDescent",
    "Summary",
    "Threshold",
    "best_settings",
    "compare_curves",
    "find_double_descent",
    "interpolation_threshold",
    "read_log",
    "summarize",
]
