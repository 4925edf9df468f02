"""The lines along n_trainable_params: which settings each joins, and the name of its method.

A method is a way to vary the parameter count. It is inferred from the table, and not from the settings' names: a line
joins the settings that differ in one key only, if their counts differ.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from skdd.analysis._columns import (
    COUNT_COLUMN,
    DATA_AXES,
    find_varying_keys,
    format_setting,
    group_settings,
    is_number,
    is_numeric,
    is_unset,
)

METHOD_KEY = "method"

Setting = dict[str, Any]


@dataclass
class _Line:
    """The `indices` of the settings that differ only in `key`, which is None for an isolated point."""

    key: str | None
    indices: list[int]


def join_settings(
    settings: Sequence[Setting], counts: Sequence[float], fixed_keys: Sequence[str] = ()
) -> list[tuple[Setting, list[int]]]:
    """Return each line's own setting, and the indices of its points in `settings`, whose parameter counts are `counts`.

    No line runs along one of `fixed_keys`. A line's setting has the entry "method" if there are several methods.
    """
    keys = [key for key in find_varying_keys(settings) if key not in (*fixed_keys, *DATA_AXES, METHOD_KEY)]
    # For each key, the number of distinct counts in each group of settings that differ only in it.
    sizes = {
        key: [len({counts[i] for i in group}) for group in group_settings(settings, [key]) if len(group) > 1]
        for key in keys
    }
    lines = _select_lines(settings, counts, [key for key in keys if max(sizes[key], default=0) > 1])
    line_keys = {line.key for line in lines}

    def is_separate_setting(key: str) -> bool:
        """Whether `key` is known not to change the count, or distinguishes lines along the same key."""
        values = {(line.key, str(settings[line.indices[0]][key])) for line in lines if line.key}
        return key not in line_keys and (set(sizes[key]) == {1} or len(values) > len(line_keys - {None}))

    method_keys = [key for key in keys if not is_separate_setting(key)]
    names = _format_method_names(lines, settings, method_keys)
    line_settings = [
        {key: value for key, value in settings[line.indices[0]].items() if key not in method_keys} for line in lines
    ]
    # The table's own column "method" takes precedence over the inferred names, if it distinguishes the lines.
    has_names = METHOD_KEY in settings[0] and len(group_settings(line_settings)) == len(lines)
    if len(set(names)) > 1 and not has_names:
        for index, (setting, name) in enumerate(zip(line_settings, names, strict=True)):
            prefix = f"{setting.pop(METHOD_KEY)}: " if METHOD_KEY in setting else ""
            line_settings[index] = {METHOD_KEY: prefix + name} | setting
    return [
        (line_settings[group[0]], [index for i in group for index in lines[i].indices])
        for group in group_settings(line_settings)
    ]


def _select_lines(settings: Sequence[Setting], counts: Sequence[float], keys: list[str]) -> list[_Line]:
    """Cover `settings` with lines along `keys`, and with isolated points where no line is possible.

    Numeric keys and long lines come first, and each line must add a point. So a full product has lines along one key.
    """
    groups = {key: group_settings(settings, [key]) for key in keys}
    candidates = {key: [[i for i in group if not is_unset(settings[i][key])] for group in groups[key]] for key in keys}

    def get_priority(key: str) -> tuple[bool, int]:
        is_ordered = all(is_number(settings[i][key]) for indices in candidates[key] for i in indices)
        return is_ordered, max(map(len, candidates[key]))

    lines: list[tuple[_Line, list[int]]] = []
    uncovered = set(range(len(settings)))
    for key in sorted(keys, key=get_priority, reverse=True):
        for indices, group in zip(candidates[key], groups[key], strict=True):
            if len({counts[i] for i in indices}) > 1 and uncovered.intersection(indices):
                lines.append((_Line(key, indices), group))
                uncovered.difference_update(indices)
    # lora_rank=None is full fine-tuning, which must not set LoRA's threshold if another method's line has that point.
    for line, group in lines:
        line.indices += [i for i in group if i in uncovered]
    uncovered.difference_update(i for _, group in lines for i in group)
    all_lines = [*(line for line, _ in lines), *(_Line(None, [i]) for i in uncovered)]
    return sorted(all_lines, key=lambda line: min(line.indices))


def _format_method_names(lines: list[_Line], settings: Sequence[Setting], keys: list[str]) -> list[str]:
    """Name each line by its key, and by its values of the other `keys` that most lines do not share."""
    is_default = {}
    for key in keys:
        values = Counter(str(settings[line.indices[0]][key]) for line in lines if line.key not in (key, None))
        is_default[key] = [
            2 * values[str(value)] > values.total() or (is_unset(value) and not values)
            for value in (settings[line.indices[0]][key] for line in lines)
        ]
    names, line_keys = [], {line.key for line in lines}
    for index, line in enumerate(lines):
        setting = settings[line.indices[0]]
        others = {key: setting[key] for key in keys if key != line.key and not is_default[key][index]}
        if line.key is None and len(others) == 1 and others.keys() <= line_keys:
            # An isolated point of a method that has lines elsewhere, such as the baseline without source weights.
            names.append(next(iter(others)))
        else:
            names.append(", ".join(filter(None, [line.key, format_setting(others)])) or "default")
    return names


def drop_derived_keys(table: pd.DataFrame, keys: list[str]) -> list[str]:
    """Drop the inferred `keys` that only describe the others, as no two settings would differ in one key only.

    These are a unique name for each setting, and a function of a numeric key along which the count is monotonic.
    """
    rows = table.dropna(subset=COUNT_COLUMN).drop_duplicates(keys)

    def is_derived(key: str, source: str) -> bool:
        if not is_numeric(rows[source]) or rows[source].hasnans or any(map(is_unset, rows[key])):
            return False
        counts = rows.groupby(source)[COUNT_COLUMN].max()
        is_monotonic = len({np.sign(b - a) for a, b in pairwise(counts)} - {0}) == 1
        return is_monotonic and len(rows.drop_duplicates([key, source])) == len(counts)

    # Of two equivalent keys, drop text before numbers, and then the later one.
    for key in sorted(keys, key=lambda key: (is_numeric(rows[key]), -list(table).index(key))):
        others = [other for other in keys if other != key]
        if not others or key in (*DATA_AXES, METHOD_KEY) or rows[key].nunique(dropna=False) == 1:
            continue
        is_name = len(rows) > 2 and rows[key].is_unique and not rows.duplicated(others).any()
        if is_name or any(is_derived(key, source) for source in others):
            keys = others
    return keys
