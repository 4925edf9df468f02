"""Reading a label table: finding its header, the role of each column, and the image file of each row."""

import json
import os
import re
import unicodedata
import warnings
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from urllib.parse import unquote

import pandas as pd

from skdd._utils.io import StrPath
from skdd._utils.tables import Rows, Table, parse_table, read_text
from skdd.datasets._image_index import (
    UNLABELED_NAMES,
    get_split,
    is_image_name,
    normalize_name,
    parse_split_name,
    scan_directory,
)

# Known headers, as `_normalize_header` returns them. The sets of image headers are in order of precedence.
_IMAGE_HEADERS = (
    {"path", "filepath", "imagepath", "imgpath"},
    {"file", "filename", "fname", "image", "imagefile", "imagename", "imageurl", "img", "imgname", "photo"},
    {"imageid", "imgid"},
)
_LABEL_HEADERS = ("label", "labels", "class", "classname", "category", "target", "choice")
_SPLIT_HEADERS = ("split", "set", "subset", "partition")
_GROUP_HEADERS = ("group", "groups", "groupid")
_INDEX_AND_NOTE_HEADERS = ("id", "index", "unnamed0", "note", "notes", "comment", "comments", "remark", "remarks")
_KNOWN_HEADERS = {"id", *_LABEL_HEADERS, *_SPLIT_HEADERS, *_GROUP_HEADERS}.union(*_IMAGE_HEADERS)

_SAMPLE_ROW_COUNT = 200
_MAX_SPLIT_VALUE_COUNT = 10
# How spreadsheets, pandas, R and databases write an empty cell.
_MISSING_VALUES = {"", "nan", "NaN", "NA", "<NA>", "N/A", "n/a", "#N/A", "NULL", "null", "\\N", "?", "-"}

# A URL's query, and what Label Studio puts before a local file's path and an uploaded file's name.
_URL_DECORATION = re.compile(r"^.*\?d=|\?.*$|^/data/upload/\d+/[0-9a-f]{8}-")

# The rank of a match between a listed path and a file's path relative to the root. With _SUFFIX, one of them ends
# with all of the other. With _PARTIAL_SUFFIX, they share only their last components.
_NO_MATCH, _PARTIAL_SUFFIX, _SUFFIX, _EQUAL = range(4)

# A rank, and up to two files.
_Match = tuple[int, *tuple[str, ...]]
# A file's normalized path relative to the root, and its actual path.
_File = tuple[str, str]


class MissingColumnError(ValueError):
    """The table has no column with a requested header."""


class ImageLocator:
    """Finds images under `root`. The tree is scanned only if a path does not exist as written."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._list_files = cache(_list_files)
        self._get_index = cache(self._build_index)

    def find_image(self, cell: str) -> str | None:
        """Return a file that `cell` could refer to."""
        if is_image_name(cell) and self._is_file(path := self._join_root(cell)):
            return str(Path(path))
        return next((str(Path(path)) for path in self._search(cell)[1:]), None)

    def locate_images(self, cells: Mapping[int, str]) -> list[str]:
        """Return a path for each line's cell. The path of a missing image is as written, so readers report it.

        A match must be as good as the table's best, so a missing cat/1.jpg is never replaced by dog/1.jpg.
        """
        paths = {line: self._join_root(cell) for line, cell in cells.items()}
        missing = [line for line, path in paths.items() if not self._is_file(path)]
        has_files = len(missing) < len(paths)
        matches = {line: self._search(cells[line]) for line in missing if not has_files or _is_absolute(cells[line])}
        min_rank = _SUFFIX if has_files else max(match[0] for match in matches.values())
        if min_rank == _NO_MATCH:
            raise ValueError(
                f"None of its images exists, such as {Path(next(iter(paths.values())))}. Pass their directory as "
                "root, or the header of their column as image."
            )
        for line, (rank, *files) in matches.items():
            if rank >= min_rank and len(files) > 1:
                raise ValueError(
                    f"Line {line} has {cells[line]!r}, which could be {files[0]} or {files[1]}. Pass the images' "
                    "directory as root, or write the full file name."
                )
            if rank >= min_rank:
                paths[line] = files[0]
        return list(paths.values())

    def _join_root(self, cell: str) -> str:
        cell = cell.replace("\\", "/")
        return str(Path(cell).expanduser()) if cell.startswith("~/") else os.path.join(self.root, cell)  # noqa: PTH118

    def _is_file(self, path: str) -> bool:
        """Whether `path` exists, by a cached listing of its directory. A file system may also ignore letter case."""
        directory, name = os.path.split(path)
        names = self._list_files(directory)
        return name in names or (bool(names) and is_image_name(name) and os.path.isfile(path))  # noqa: PTH113

    @cached_property
    def _files(self) -> list[_File]:
        return sorted(scan_directory(self.root)[0].iter_images(), key=lambda file: file[0].count("/"))

    def _build_index(self, component_count: int, has_extension: bool) -> dict[str, tuple[_File, ...]]:
        """Map the last components of a relative path to the two shallowest files that end with them."""
        index: dict[str, tuple[_File, ...]] = {}
        for file in self._files:
            stem, _, extension = file[0].rpartition(".")
            if len(parts := stem.split("/")) >= component_count:
                suffix = "/".join(parts[-component_count:]) + f".{extension.lower()}" * has_extension
                index[suffix] = (*index.get(suffix, ()), file)[:2]
        return index

    def _search(self, cell: str) -> _Match:
        """Match `cell` against the scanned files, as written and then as a URL."""
        match = self._search_suffixes(cell)
        if match[0] == _NO_MATCH and (decoded_cell := unquote(_URL_DECORATION.sub("", cell))) != cell:
            return self._search_suffixes(decoded_cell)
        return match

    def _search_suffixes(self, cell: str) -> _Match:
        """Match the files that share the most trailing components with `cell`."""
        parts = [part for part in normalize_name(cell).replace("\\", "/").split("/") if part != "."]
        if has_extension := is_image_name(cell):
            stem, _, extension = parts[-1].rpartition(".")
            parts[-1] = f"{stem}.{extension.lower()}"
        for start in range(len(parts)):
            shared_count = len(parts) - start
            if files := self._get_index(shared_count, has_extension).get("/".join(parts[start:])):
                if complete_matches := [path for name, path in files if name.count("/") + 1 == shared_count]:
                    return _SUFFIX if start else _EQUAL, *complete_matches
                # Splits often reuse file names, so train/1.jpg does not match test/1.jpg.
                directory = files[0][0].split("/")[-shared_count - 1]
                if start and len({get_split(parts[start - 1]), get_split(directory)} - {None}) > 1:
                    break
                return _PARTIAL_SUFFIX if start else _SUFFIX, *(path for _, path in files)
        return (_NO_MATCH,)


def _list_files(directory: str) -> frozenset[str]:
    with suppress(OSError), os.scandir(directory) as entries:
        return frozenset(entry.name for entry in entries if entry.is_file())
    return frozenset()


def _is_absolute(cell: str) -> bool:
    """Whether `cell` is an absolute path on any operating system, or a URL."""
    return bool(re.match(r"(\w+:)?[/\\]", cell))


def _normalize_header(header: str) -> str:
    """Remove case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", header).casefold()


def _find_known_header(rows: Rows, requested_headers: Iterable[str]) -> int | None:
    """Return the line with the most known headers, above the first row that has an image's name."""
    known_headers = _KNOWN_HEADERS | set(map(_normalize_header, requested_headers))
    counts = {}
    for line, row in rows.items():
        if _count_cells(row) > 1:
            if any(map(is_image_name, row)):
                break
            counts[line] = sum(_normalize_header(cell) in known_headers for cell in row if cell)
    if not any(counts.values()):
        return None
    line = max(counts, key=counts.__getitem__)
    # With the wrong separator, a title such as "Image labels" is split, but most rows are not.
    widths = [len(row) for number, row in rows.items() if number > line]
    return line if 2 * sum(width > 1 for width in widths) > len(widths) else None


def _is_sample_row(row: Sequence[str], next_row: Sequence[str], locator: ImageLocator) -> bool:
    """Whether a supposed header holds an image's ID, in a column where `next_row` does."""
    if any(map(is_image_name, next_row)):
        return False
    return any(locator.find_image(a) and locator.find_image(b) for a, b in zip(row, next_row, strict=False))


def _infer_header(rows: Rows, locator: ImageLocator) -> Table:
    """Build a table that has no known header. The header, if any, is the multi-cell row above the first image."""
    rows = {line: row for line, row in rows.items() if not row[0].startswith("#") or any(map(is_image_name, row))}
    wide_rows = {line: row for line, row in rows.items() if _count_cells(row) > 1}
    if not wide_rows:
        raise ValueError("No row has both an image and a label. Separate the two with a comma, a semicolon or a tab.")
    start = next((line for line, row in wide_rows.items() if any(map(is_image_name, row))), None)
    if start is not None:
        header_line = max((line for line in wide_rows if line < start), default=start)
    else:
        header_line = max(wide_rows, key=lambda line: _count_cells(wide_rows[line]))
    header, body = rows[header_line], {line: row for line, row in rows.items() if line > header_line}
    has_repeated_cell = any(
        a and a == b for row in body.values() if row != header for a, b in zip(header, row, strict=False)
    )
    if header_line == start or has_repeated_cell or (start is None and any(map(locator.find_image, header))):
        return Table(None, {header_line: header} | body)
    return Table(header, {line: row for line, row in body.items() if row != header})


def _count_cells(row: Sequence[str]) -> int:
    return len(row) - row.count("")


@dataclass(frozen=True)
class _Column:
    header: str
    cells: pd.Series

    @property
    def key(self) -> str:
        return _normalize_header(self.header)

    @cached_property
    def _flags(self) -> pd.Series:
        return self.cells.map({cell: _parse_flag(cell) for cell in self.cells.unique()})

    @property
    def has_flags(self) -> bool:
        """Whether most cells are 0, 1, true or false."""
        return 2 * self._flags.notna().sum() > len(self.cells)

    def parse_flags(self) -> pd.Series:
        for line, cell in self.cells[self._flags.isna()].items():
            raise ValueError(f"Line {line} has {cell!r} in the column {self.header!r}. Write 0 or 1.")
        return self._flags.astype(bool)


def _parse_flag(cell: str) -> bool | None:
    with suppress(ValueError):
        return {0.0: False, 1.0: True}.get(float(cell.replace(",", ".")))
    return {"false": False, "true": True}.get(cell.lower())


class ColumnSelector:
    """Assigns each column to at most one role. A requested header precedes a known one, which precedes the values."""

    def __init__(self, frame: pd.DataFrame) -> None:
        self._has_header = any(frame.columns)
        headers = frame.columns if self._has_header else map(str, range(1, frame.shape[1] + 1))
        columns = [_Column(header, frame.iloc[:, index]) for index, header in enumerate(headers)]
        self._unused = {
            index: column for index, column in enumerate(columns) if frame.columns[index] or column.cells.any()
        }
        names = [column.header for column in self._unused.values()]
        self._description = f"Its columns are {names}." if self._has_header else f"It has no header: use {names}."

    def select_columns(
        self, locator: ImageLocator, image: str | None, labels: Sequence[str], group: str | None
    ) -> dict[str, pd.Series]:
        """Return the cells of "path" and "label", and of "split" and "group" if the table has them."""
        image_column = self._pop_requested(image, "image") if image else None
        label_columns = [self._pop_requested(label, "label") for label in labels]
        group_column = self._pop_requested(group, "group") if group else self._pop_known(_GROUP_HEADERS, "group")
        # If there is a column "x", then "y" is a coordinate.
        label_headers = _LABEL_HEADERS if self._find_indices(["x"]) else (*_LABEL_HEADERS, "y")
        if not label_columns and (label_column := self._pop_known(label_headers, "label")):
            label_columns = [label_column]
        paths = (image_column or self._pop_images(locator)).cells
        splits = self._pop_splits(can_be_labels=not label_columns)
        columns = {"path": paths, "label": self._decode_labels(label_columns), "split": splits}
        columns["group"] = group_column.cells if group_column else None
        return {role: cells for role, cells in columns.items() if cells is not None}

    def _find_indices(self, keys: Iterable[str]) -> list[int]:
        return [index for key in keys for index, column in self._unused.items() if column.key == key]

    def _pop_requested(self, header: str, role: str) -> _Column:
        """Remove and return the unused column with `header`, which the parameter `role` requested."""
        indices = [index for index, column in self._unused.items() if column.header == header]
        indices = indices or self._find_indices([_normalize_header(header)])
        if len(indices) != 1:
            error_type = ValueError if indices else MissingColumnError
            raise error_type(f"{role}={header!r} must match one column, not {len(indices)}. {self._description}")
        return self._unused.pop(indices[0])

    def _pop_known(self, keys: Sequence[str], role: str) -> _Column | None:
        """Remove the columns with one of `keys`, and return the first. They must agree, like names and indices."""
        columns = [self._unused.pop(index) for index in self._find_indices(keys)]
        if any((pd.factorize(column.cells)[0] != pd.factorize(columns[0].cells)[0]).any() for column in columns[1:]):
            advice = "Rename all but one" if role == "split" else f"Pass the header of one as {role}"
            raise ValueError(f"Each of {[column.header for column in columns]} could hold the {role}s. {advice}.")
        return columns[0] if columns else None

    def _pop_images(self, locator: ImageLocator) -> _Column:
        """Remove and return the column of images, chosen by its header and by the number of files that it matches."""
        samples = {
            index: column.cells.iloc[:: max(1, len(column.cells) // _SAMPLE_ROW_COUNT)].tolist()
            for index, column in self._unused.items()
        }
        # Only a table without a known image header is searched by its values.
        tiers = [indices for keys in _IMAGE_HEADERS if (indices := sorted(self._find_indices(keys)))]
        if not tiers:
            file_name_indices = [index for index, cells in samples.items() if any(map(is_image_name, cells))]
            tiers = [file_name_indices] if file_name_indices else [self._find_indices(["id"]), list(samples)]
        candidates = [index for tier in tiers for index in tier]
        if not candidates:
            raise ValueError(f"It has no column of images. {self._description}")
        for tier in tiers if len(candidates) > 1 else ():
            files = {index: set(map(locator.find_image, samples[index])) - {None} for index in tier}
            if largest_file_set := max(files.values(), key=len, default=None):
                # A column of labels such as 0 and 1 matches far fewer files than the column of IDs does.
                matching_indices = [index for index in tier if 2 * len(files[index]) > len(largest_file_set)]
                if any(files[index] != largest_file_set for index in matching_indices):
                    headers = [self._unused[index].header for index in matching_indices]
                    raise ValueError(f"Each of {headers} could hold the images. Pass the header of one as image.")
                columns = [self._unused.pop(index) for index in matching_indices]
                return columns[0]
        return self._unused.pop(candidates[0])

    def _pop_splits(self, can_be_labels: bool) -> pd.Series | None:
        """Remove the column of splits and return its cells, or None. `can_be_labels` means that no labels are found."""
        if column := self._pop_known(_SPLIT_HEADERS, "split"):
            return column.cells
        candidates = {
            index: cells for index, column in self._unused.items() if (cells := _parse_splits(column)) is not None
        }
        if can_be_labels and len(self._unused) == 1:
            # The only other column holds labels such as "train" and "car", unless all of its values are splits.
            candidates = {index: cells for index, cells in candidates.items() if cells.map(get_split).notna().all()}
        if len(candidates) > 1:
            headers = [self._unused[index].header for index in candidates]
            raise ValueError(f"Each of {headers} could hold the splits. Rename one to 'split'.")
        for index in candidates:
            del self._unused[index]
        return next(iter(candidates.values()), None)

    def _decode_labels(self, columns: list[_Column]) -> pd.Series:
        """Return the labels in one column or in one-hot `columns`. If `columns` is empty, the unused ones are read."""
        if not columns:
            columns = [column for column in self._unused.values() if column.header]
            columns = [column for column in columns if column.key not in _INDEX_AND_NOTE_HEADERS] or columns
        if len(columns) == 1:
            return columns[0].cells
        if not (columns and self._has_header and all(column.has_flags for column in columns)):
            raise ValueError(
                f"Cannot determine which column holds the labels. {self._description} Pass the header of one as label."
            )
        one_hot = pd.concat(
            [column.parse_flags() for column in columns], axis=1, keys=[column.header for column in columns]
        )
        for line, count in one_hot.sum(axis=1).loc[lambda counts: counts != 1].items():
            raise ValueError(
                f"Line {line} has a 1 in {count} of the columns {list(one_hot)}, but an image has exactly one class. "
                "Correct the line, or pass the header of one column as label."
            )
        return one_hot.idxmax(axis=1).astype(object)


def _parse_splits(column: _Column) -> pd.Series | None:
    """Return each row's split if `column` holds flags such as is_valid, or mostly names of splits. Otherwise None."""
    name = parse_split_name(re.sub(r"^is(.*?)(image)?$", r"\1", column.key)) if column.key.startswith("is") else None
    if name and column.has_flags:
        other_split = "test" if name.split == "train" else "train"
        return column.parse_flags().map({True: name.split, False: other_split}).astype(object)
    counts = column.cells[column.cells != ""].value_counts()
    if len(counts) > _MAX_SPLIT_VALUE_COUNT or any(map(is_image_name, counts.index)):
        return None
    split_count = sum(count for cell, count in counts.items() if get_split(cell))
    has_train = any(get_split(cell) == "train" for cell in counts.index)
    return column.cells if has_train and 2 * split_count > counts.sum() else None


def read_image_csv(
    path: StrPath,
    *,
    root: StrPath | None = None,
    image: str | None = None,
    label: str | Sequence[str] | None = None,
    group: str | None = None,
    encoding: str = "utf-8-sig",
) -> pd.DataFrame:
    """Read a table with a column of image paths or IDs, and a column of labels or one-hot columns.

    Cells may be separated by commas, semicolons, tabs, bars or spaces. A ``.jsonl`` file has an object per row.
    Without a header, the columns are named "1", "2" and so on. Every cell stays text, so ``007`` and ``7`` are two
    classes.

    Parameters
    ----------
    path : path
        The file.
    root : path, default=None
        The directory that holds the images, at any depth. None is the file's own directory.
    image : str, default=None
        The header of the images. None takes a usual one, such as "path" or "filename", or else the column that names
        image files.
    label : str or list of str, default=None
        The header of the labels, or the headers of one-hot columns. None takes a usual one, such as "label" or
        "class", or else all other columns if they are a single column or one-hot columns.
    group : str, default=None
        The header of the groups, such as patients. None takes "group", if there is one.
    encoding : str, default="utf-8-sig"
        The file's text encoding.

    Returns
    -------
    table : DataFrame
        A row per image, in the file's order: ``path``, ``label`` and, if the file has them, ``split`` ("train", "val"
        or "test") and ``group``.
    """
    path = Path(path).expanduser()
    locator = ImageLocator(path.parent if root is None else Path(root).expanduser())
    labels = [label] if isinstance(label, str) else list(label or ())
    try:
        frame = _read_cells(path, encoding, [*filter(None, [image, group, *labels])], locator)
        table = pd.DataFrame(ColumnSelector(frame).select_columns(locator, image, labels, group), dtype=object)
        _check_image_names(table["path"])
        for role in table.columns.drop("path"):
            table[role] = _parse_cells(table[role], role)
        table["path"] = locator.locate_images(table["path"].to_dict())
        table = _drop_rows(table, table["label"].str.casefold().isin(UNLABELED_NAMES), "unlabeled", path)
        table = _drop_rows(table, _find_repeated_rows(table), "repeated", path)
        return table.assign(path=pd.Series(map(Path, table["path"]), table.index, object)).reset_index(drop=True)
    except ValueError as error:
        error_type = MissingColumnError if isinstance(error, MissingColumnError) else ValueError
        raise error_type(f"{path} cannot be read as images and labels. {error}") from error


def _read_cells(path: Path, encoding: str, requested_headers: list[str], locator: ImageLocator) -> pd.DataFrame:
    """Return text cells, indexed by line number."""
    text = read_text(path, encoding)
    if path.suffix.lower() == ".jsonl":
        records = {
            number: _parse_json_line(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()
        }
        return pd.DataFrame(records.values(), list(records), dtype=object).fillna("").map(str).astype(object)
    table = parse_table(text, partial(_find_known_header, requested_headers=requested_headers))
    if table.header and table.rows and _is_sample_row(table.header, next(iter(table.rows.values())), locator):
        # One of its cells is a label such as "photo", which is also a known header.
        table = parse_table(text, lambda rows: None)
    if table.header is None:
        table = _infer_header(table.rows, locator)
    if not table.rows:
        raise ValueError("It has no rows below its header.")
    return table.to_frame()


def _parse_json_line(line_number: int, line: str) -> dict[str, object]:
    with suppress(json.JSONDecodeError):
        if isinstance(record := json.loads(line), dict):
            return record
    raise ValueError(f"Line {line_number} is not a JSON object.")


def _check_image_names(cells: pd.Series) -> None:
    """Raise ValueError for an empty cell, and for a total or a note in a column of file names."""
    has_extension = cells.map(is_image_name).astype(bool)
    is_invalid = ~has_extension & ~cells.str.contains(".", regex=False) if has_extension.any() else cells == ""
    for line, cell in cells[is_invalid].items():
        raise ValueError(f"Line {line} has {cell!r} instead of an image's path. Correct it or remove the line.")


def _parse_cells(cells: pd.Series, role: str) -> pd.Series:
    """Validate and normalize each distinct label, split or group. An error names the value's first line."""
    values: dict[str, str] = {}
    first_spellings: dict[str, tuple[int, str]] = {}
    for line, cell in cells.drop_duplicates().items():
        if cell in _MISSING_VALUES:
            raise ValueError(f"Line {line} has no {role}: the cell is {cell!r}. Fill it in, or remove the line.")
        if "\n" in cell:
            raise ValueError(f"Line {line} has a {role} of several lines. Close its quote, or remove the line.")
        if (value := get_split(cell) if role == "split" else normalize_name(cell.replace("\xa0", " "))) is None:
            raise ValueError(f"Line {line} has the split {cell!r}. Write train, val or test.")
        first_line, first_value = first_spellings.setdefault(_normalize_spelling(value), (line, value))
        if first_value != value:
            raise ValueError(
                f"Lines {first_line} and {line} have the {role}s {[first_value, value]}. Use one spelling."
            )
        values[cell] = value
    return cells.map(values).astype(object)


def _normalize_spelling(cell: str) -> str:
    """Return a key that is equal for "Cat" and "cat.", and for "1" and "1.0". Single letters keep their case."""
    cell = re.sub(r"\.0*$", "", " ".join(unicodedata.normalize("NFKC", cell).split()))
    return cell.casefold() if len(cell) > 1 else cell


def _find_repeated_rows(table: pd.DataFrame) -> pd.Series:
    """Mark rows that repeat an earlier one. One file with two labels, splits or groups is an error."""
    resolve_directory = cache(os.path.realpath)
    files = [f"{resolve_directory(directory)}/{name}" for directory, name in map(os.path.split, table["path"])]
    codes = table.assign(path=pd.factorize(pd.Series(files, dtype=object))[0])
    is_repeated = codes.duplicated()
    for line, code in codes["path"][codes["path"].duplicated() & ~is_repeated].items():
        first_line = (codes["path"] == code).idxmax()
        raise ValueError(f"Lines {first_line} and {line} have conflicting values for {table['path'][line]}. Keep one.")
    return is_repeated


def _drop_rows(table: pd.DataFrame, is_dropped: pd.Series, reason: str, path: Path) -> pd.DataFrame:
    """Return `table` without the rows where `is_dropped` is set, and name their lines in a warning."""
    if lines := table.index[is_dropped].tolist():
        listed = ", ".join(map(str, lines[:5])) + ", ..." * (len(lines) > 5)
        warnings.warn(f"{len(lines)} left out as {reason} rows of {path}: line {listed}", stacklevel=3)
    return table[~is_dropped]
