"""Verification records: what code from outside skdd computed when runs were stored.

A record's name is part of the key of every run that used that code. If the code now computes something else, no record
matches, and the runs get new keys. The earlier runs stay, and are reused if the code changes back.
"""

import json
import uuid
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from skdd._utils.hashing import compute_content_hash
from skdd._utils.io import add_checksum, verify_checksum, write_bytes
from skdd._utils.progress import print_notice

# Relative to a vector's norm. It allows for the rounding of another CPU or thread count.
_TOLERANCE = 1e-3
_VECTOR_LENGTH = 64
#: The prefix of a value that a callback or a scorer reports. It is compared only if it repeats: it may be a duration.
REPORTED = "reported"


class VerificationRecords:
    """The records of a store or a checkpoint directory. An instance executes each subject once."""

    def __init__(self, directory: Path) -> None:
        self._directory, self._names = directory, dict[tuple[str, str], str]()
        #: Whether any subject has shown a second behavior, or could not be executed.
        self.has_mismatch = False

    def verify(self, label: str, subject: Any, execute: Callable[[str], dict[str, Any]], arguments: str = "") -> str:
        """The name of the record that matches the named arrays from `execute`. It is created if there is none.

        `subject` identifies the code, and `label` names it in messages. `execute` gets the first record's `arguments`.
        """
        directory, records = self._directory / compute_content_hash(subject=subject), {}
        for path in sorted(directory.glob("*.json")):
            with suppress(ValueError):
                records[path.stem] = verify_checksum(json.loads(path.read_bytes()))
        arguments = next((record["arguments"] for record in records.values()), arguments)
        if (key := (directory.name, arguments)) not in self._names:
            try:
                self._names[key], vectors = _find_match(label, records, partial(execute, arguments))
            except Exception as error:
                print_notice(f"Stored runs are not reused, because verifying the {label} raised {error!r}.")
                self._names[key], vectors, self.has_mismatch = uuid.uuid4().hex, None, True
            self.has_mismatch |= bool(records.keys() - {self._names[key]})
            # A directory that cannot be written is reported when there is a run to store.
            with suppress(OSError):
                if vectors is not None:
                    content = json.dumps(add_checksum({"arguments": arguments, "vectors": vectors}))
                    write_bytes(directory / f"{self._names[key]}.json", content.encode())
        return self._names[key]


def _find_match(label: str, records: dict[str, Any], execute: Callable[[], dict[str, Any]]) -> tuple[str, Any]:
    """Execute the code. Returns the name of the matching record, or a new record's name and vectors."""
    actual = _summarize(execute())
    for name, record in records.items():
        if record["vectors"].keys() == actual.keys() and all(
            len(vector) == len(actual[key])
            and np.linalg.norm(np.subtract(vector, actual[key])) <= _TOLERANCE * np.linalg.norm(vector)
            for key, vector in record["vectors"].items()
            if vector is not None
        ):
            return name, None
    if records:
        print_notice(f"Training again: the code of the {label} computes other values than for the stored runs.")
    reported = [key for key in actual if key.startswith(REPORTED)]
    repeated = _summarize(execute()) if reported else {}
    vectors = actual | {key: None for key in reported if repeated.get(key) != actual[key]}
    return compute_content_hash(vectors=vectors), vectors


def _summarize(arrays: dict[str, Any]) -> dict[str, list[float]]:
    """Each array as a short vector of sums. Their weights are uneven, so that changes do not cancel."""
    return {
        name: [
            float(np.nan_to_num(part.astype(float), posinf=0, neginf=0) @ np.cos(np.arange(len(part))))
            for part in np.array_split(np.ravel(array), min(_VECTOR_LENGTH, np.size(array)) or 1)
        ]
        for name, array in arrays.items()
    }
