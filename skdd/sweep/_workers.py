"""Assigning groups of runs to this process, to joblib's workers or to a Dask cluster, and showing their progress.

A group can take hours to return, so local workers write each run's epoch to a shared array. Dask workers share no disk
with the store: a task trains its group for one checkpoint interval and returns what it would have saved. This process
stores that, and resubmits the unfinished runs. `distributed` is optional, so only the Dask functions import it.
"""

import atexit
import os
import shutil
import tempfile
import threading
import uuid
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import cycle
from pathlib import Path
from typing import Any

import joblib
import numpy as np
from filelock import BaseFileLock, FileLock, Timeout
from joblib.externals.loky.process_executor import TerminatedWorkerError
from joblib.parallel import SequentialBackend, get_active_backend

from skdd._config.run_keys import get_sharing_key
from skdd._config.settings import AutoPrecision, SettingScope
from skdd._data.sample_source import is_on_disk
from skdd._storage.records import RunRecord, RunResult, RunState
from skdd._storage.store import Store
from skdd._training.cost import Cost
from skdd._training.devices import divide_memory, get_auto_precision, list_usable_gpus, resolve_device
from skdd._training.trainer import MAX_GROUP_SIZE
from skdd._utils.processes import initialize_worker, limit_spin_count
from skdd._utils.progress import WeightedProgressBar, print_notice
from skdd.sweep._plan import Plan, PlannedRun
from skdd.sweep._runners import Runner, attach_probes, get_runner_class

_POLL_SECONDS = 0.1
_MAX_ATTEMPTS = 3
_GOLDEN_RATIO = (1 + 5**0.5) / 2


@dataclass
class EpochRange:
    """The epochs that a run has yet to train. An estimator without epochs has one."""

    cost: Cost
    start: int
    end: int

    def get_cost(self, epoch: int) -> float:
        """Return the estimated cost of training from `start` to `epoch`."""
        return self.cost.sum_until(epoch) - self.cost.sum_until(self.start)

    @property
    def total_cost(self) -> float:
        return self.get_cost(self.end)


class _ProgressMonitor:
    """Updates a progress bar from `epoch_counts`, the shared array with each run's current epoch."""

    def __init__(
        self, bar: WeightedProgressBar, epoch_counts: np.ndarray, groups: list[dict[int, EpochRange]], worker_count: int
    ) -> None:
        self._bar, self._epoch_counts, self._previous_counts = bar, epoch_counts, np.zeros(len(epoch_counts), np.int64)
        self._ranges = {index: epoch_range for group in groups for index, epoch_range in group.items()}
        self._done_cost, self._total_cost = 0.0, sum(epochs.total_cost for epochs in self._ranges.values())
        self._trained_epochs = sum(epochs.start for epochs in self._ranges.values())
        # Setting a group up takes about as long as some fixed number of its epochs.
        setup_costs = [sum(epochs.cost.sum_until(1) for epochs in group.values()) for group in groups]
        self._later_indices = [index for group in groups[worker_count:] for index in group]
        self._remaining_setups = sum(setup_costs[worker_count:]) / sum(setup_costs[:worker_count])

    def update_bar(self) -> None:
        epoch_counts = np.array(self._epoch_counts)
        changed_indices = np.flatnonzero(epoch_counts != self._previous_counts)
        for index in changed_indices.tolist():
            epoch_range, epoch = self._ranges[index], int(epoch_counts[index])
            previous_epoch = int(self._previous_counts[index]) or epoch_range.start
            if epoch < previous_epoch:
                # The run restarted from an earlier epoch.
                self._total_cost += epoch_range.get_cost(previous_epoch) - epoch_range.get_cost(epoch)
            else:
                self._done_cost += epoch_range.get_cost(epoch) - epoch_range.get_cost(previous_epoch)
            self._trained_epochs += epoch - previous_epoch
        self._previous_counts = epoch_counts
        if changed_indices.size:
            remaining_setups = 0 if epoch_counts[self._later_indices].any() else self._remaining_setups
            self._bar.advance(
                self._trained_epochs, self._done_cost, self._total_cost - self._done_cost, remaining_setups
            )
        else:
            self._bar.update(0)


@contextmanager
def _show_progress(
    epoch_counts: np.ndarray, groups: list[dict[int, EpochRange]], worker_count: int, unit: str, verbose: bool | str
) -> Iterator[None]:
    """Update a progress bar from a background thread. `groups` are in starting order, and keyed by run index."""
    if not verbose:
        yield
        return
    stop_event, epoch_ranges = threading.Event(), [epoch_range for group in groups for epoch_range in group.values()]
    total, done = sum(epochs.end for epochs in epoch_ranges), sum(epochs.start for epochs in epoch_ranges)
    with WeightedProgressBar(total, verbose, "sweep", unit, done) as bar:
        monitor = _ProgressMonitor(bar, epoch_counts, groups, worker_count)

        def track_progress() -> None:
            while not stop_event.wait(_POLL_SECONDS):
                monitor.update_bar()
            monitor.update_bar()

        thread = threading.Thread(target=track_progress, daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop_event.set()
            thread.join()


@dataclass
class _InMemoryRunStorage:
    """Replaces the store on a worker: it holds the runs' initial states, and collects what they save."""

    initial_states: dict[tuple[str, int], RunState | None]
    curves: dict[tuple[str, int | None], RunResult] = field(default_factory=dict)
    states: dict[tuple[str, int], RunState] = field(default_factory=dict)

    def read(self, key: str, epochs: int | None) -> RunResult | None:
        return self.curves.get((key, epochs))

    def write(self, key: str, epochs: int | None, run_result: RunResult) -> None:
        self.curves[key, epochs] = run_result

    def load_state(self, key: str, epochs: int) -> RunState | None:
        return self.states.get((key, epochs)) or self.initial_states[key, epochs]

    def save_state(self, key: str, epochs: int, state: RunState) -> None:
        self.states[key, epochs] = state


@dataclass
class _TaskInput:
    """The input of a Dask task. It is published on the scheduler, because Dask warns about large task arguments."""

    group: list[PlannedRun]
    storage: _InMemoryRunStorage | None
    raise_errors: bool
    #: How many tasks run at once on each machine.
    task_counts: dict[str, int]
    sweep_run_count: int


def _train_on_cluster(
    client: Any,
    plan: Plan,
    groups: list[list[PlannedRun]],
    store: Store | None,
    raise_errors: bool,
    epoch_counts: np.ndarray,
    sweep_run_count: int,
) -> Iterator[dict[int, RunResult]]:
    """Submit the groups to a Dask cluster, and yield the results of the runs that end in each task."""
    from distributed import KilledWorker, WorkerPlugin, as_completed

    # Dask sends a plugin to each worker once, also to one that joins or restarts. Scattered data would be lost.
    plugin, plugin_name = WorkerPlugin(), f"skdd-{uuid.uuid4().hex}"
    plugin.plan = _load_unreachable_files(client, plan)
    client.register_plugin(plugin, name=plugin_name)
    pending_groups, completed_futures = groups[::-1], as_completed(loop=client.loop)
    submitted: dict[Any, tuple[list[PlannedRun], str]] = {}
    try:
        while pending_groups or submitted:
            # Few at a time, because each task holds its checkpoints in memory.
            while pending_groups and len(submitted) <= (task_counts := _count_tasks_by_host(client)).total():
                group, input_name = pending_groups.pop(), f"skdd-{uuid.uuid4().hex}"
                task_input = _TaskInput(
                    group, _load_storage(plan, group, store), raise_errors, task_counts, sweep_run_count
                )
                client.publish_dataset(task_input, name=input_name)
                future = client.submit(_train_group, plugin_name, input_name, pure=False)
                submitted[future] = group, input_name
                completed_futures.add(future)
            future = next(completed_futures)
            group, input_name = submitted.pop(future)
            client.unpublish_dataset(input_name)
            try:
                run_results, storage = future.result()
            except KilledWorker as error:
                runner, storage = Runner(plan, store, raise_errors), None
                for run in group:
                    runner.fail(run, error)
                run_results = runner.run_results
            if store is not None and storage is not None:
                for (key, epochs), run_result in storage.curves.items():
                    store.write(key, epochs, run_result)
                    epoch_counts[[run.index for run in group if run.key == key]] = run_result.last_epoch
                for (key, total_epochs), state in storage.states.items():
                    store.save_state(key, total_epochs, state)
            if unfinished_runs := [run for run in group if run.index not in run_results]:
                pending_groups.append(unfinished_runs)
            yield run_results
    finally:
        client.cancel(list(submitted))
        for _, input_name in submitted.values():
            client.unpublish_dataset(input_name)
        client.unregister_worker_plugin(plugin_name)


def _load_unreachable_files(client: Any, plan: Plan) -> Plan:
    """Return `plan`, with its samples on disk read into memory if some worker cannot read their files."""
    distinct_samples = {id(samples): samples for samples in plan.loaded_samples if samples is not None}
    views = [X for samples in distinct_samples.values() for X in (samples.X, samples.X_val) if is_on_disk(X)]
    if not views:
        return plan
    # A task makes an adaptive cluster start its first worker.
    client.submit(int, pure=False).result()
    if all(client.run(_can_read_views, views).values()):
        return plan
    print_notice(
        "A Dask worker cannot read the image files at the same paths, so all decoded images are held in memory and "
        "sent to each worker. Put the files on a shared disk to avoid that."
    )
    loaded = {
        key: replace(
            samples, X=np.asarray(samples.X), X_val=None if samples.X_val is None else np.asarray(samples.X_val)
        )
        for key, samples in distinct_samples.items()
    }
    return replace(plan, loaded_samples=[loaded.get(id(samples)) for samples in plan.loaded_samples])


def _can_read_views(views: list[Any]) -> bool:
    """Whether this process decodes the first and the last sample of each view to the expected pixels."""
    try:
        for view in views:
            view.take([0, -1])
    except ValueError:
        return False
    return True


def _count_tasks_by_host(client: Any) -> Counter[str]:
    """Count the tasks that each host can run concurrently."""
    from distributed.comm import get_address_host

    return Counter(get_address_host(address) for address, count in client.nthreads().items() for _ in range(count))


def _load_storage(plan: Plan, group: list[PlannedRun], store: Store | None) -> _InMemoryRunStorage | None:
    """Load the checkpoints of the group's runs, to send them to a worker."""
    if store is None:
        return None
    keys = [(run.key, epochs) for run in group if (epochs := plan.candidates[run.candidate].epochs)]
    return _InMemoryRunStorage({(key, epochs): store.load_state(key, epochs) for key, epochs in keys})


def _train_group(plugin_name: str, input_name: str) -> tuple[dict[int, RunResult], _InMemoryRunStorage | None]:
    """Train a group on a Dask worker. Return the results of the runs that ended, and the data to store."""
    from distributed import get_client, get_worker
    from distributed.comm import get_address_host

    worker, task_input = get_worker(), get_client().get_dataset(input_name)
    plan, group, storage = worker.plugins[plugin_name].plan, task_input.group, task_input.storage
    settings = plan.candidates[group[0].candidate].settings
    runner = get_runner_class(plan, group)(
        plan, storage, task_input.raise_errors, sweep_run_count=task_input.sweep_run_count
    )
    with divide_memory(task_input.task_counts.get(get_address_host(worker.address))):
        run_results = runner.train(
            group, settings.device if settings else "cpu", stop_at_first_save=storage is not None
        )
    return run_results, storage and _InMemoryRunStorage({}, storage.curves, storage.states)


@dataclass(frozen=True)
class Workers:
    """Where a sweep trains, from the options of DoubleDescentCurve and from joblib's active backend."""

    n_jobs: int | None
    devices: str | Sequence[str]
    raise_errors: bool
    verbose: bool | str

    def get_auto_precision(self, plan: Plan) -> AutoPrecision:
        """Resolve precision="auto" to one precision that is fast on every worker."""
        if (client := _get_dask_client()) is not None:
            return client.submit(_get_device_precision, _get_plan_device(plan), pure=False).result()
        precisions = {_get_device_precision(device) for device in self._get_devices(plan)}
        return "float32" if "float32" in precisions else "bf16" if precisions == {"bf16"} else "bf16-if-large"

    def get_worker_count(self, plan: Plan) -> int:
        """Return the number of groups that train concurrently."""
        client = _get_dask_client()
        return len(self._get_devices(plan)) if client is None else max(1, sum(client.nthreads().values()))

    def train(
        self, plan: Plan, runs: list[PlannedRun], store: Store | None, costs: dict[int, Cost], n_runs: int
    ) -> dict[int, RunResult]:
        """Train `runs`, and return their results by run index. `n_runs` also counts the sweep's stored runs."""
        runs = attach_probes(plan, runs)
        plan, worker_count = plan.drop_raw_samples(), self.get_worker_count(plan)
        epoch_ranges = {run.index: _get_epoch_range(plan, run, store, costs.get(run.index, Cost())) for run in runs}
        # The most expensive groups start first, so that workers finish together and the time estimate is based on them.
        groups = _assign_groups(plan, runs, worker_count)
        groups.sort(key=lambda group: -sum(epoch_ranges[run.index].total_cost for run in group))
        unit = "epoch" if plan.candidates[runs[0].candidate].settings else "run"
        run_results: dict[int, RunResult] = {}
        with tempfile.TemporaryDirectory(prefix="skdd-", ignore_cleanup_errors=True) as directory_name:
            round_directory = Path(directory_name)
            epoch_counts = np.memmap(round_directory / "epochs", np.int64, "w+", shape=max(epoch_ranges) + 1)
            if (client := _get_dask_client()) is not None:
                results = _train_on_cluster(client, plan, groups, store, self.raise_errors, epoch_counts, n_runs)
            else:
                # n_jobs=1 asks for one run at a time.
                run_count, devices = 1 if self.n_jobs == 1 else n_runs, tuple(self._get_devices(plan))
                lock_directory = _get_lock_directory(devices) if len(set(devices)) > 1 else None
                task = _Task(
                    plan, store, devices, self.raise_errors, round_directory, run_count, os.getpid(), lock_directory
                )
                results = _train_locally(task, groups)
            group_ranges = [{run.index: epoch_ranges[run.index] for run in group} for group in groups]
            with _show_progress(epoch_counts, group_ranges, worker_count, unit, self.verbose):
                for group_results in results:
                    run_results |= group_results
                    epoch_counts[list(group_results)] = [epoch_ranges[index].end for index in group_results]
        return run_results

    def _get_devices(self, plan: Plan) -> list[str]:
        """Return the device of each worker."""
        devices = self.devices
        if isinstance(devices, str) and devices == "auto":
            devices = _get_plan_device(plan)
            if devices == "auto" and (gpus := [f"cuda:{i}" for i in list_usable_gpus()]):
                return gpus[: self.n_jobs] if self.n_jobs and self.n_jobs > 0 else gpus
        names = [str(resolve_device(name)) for name in ([devices] if isinstance(devices, str) else devices)]
        if not names:
            raise ValueError("devices is empty. Pass 'auto', or a list such as ['cuda:0', 'cuda:1'].")
        return names * joblib.effective_n_jobs(self.n_jobs) if names == ["cpu"] else names


def _get_dask_client() -> Any:
    """Return the client of joblib's active backend if that is Dask, and otherwise None."""
    return getattr(get_active_backend()[0], "client", None)


def _get_plan_device(plan: Plan) -> str:
    return next((candidate.settings.device for candidate in plan.candidates if candidate.settings), "cpu")


def _get_device_precision(device: str) -> AutoPrecision:
    return get_auto_precision(resolve_device(device))


def _get_epoch_range(plan: Plan, run: PlannedRun, store: Store | None, cost: Cost) -> EpochRange:
    epochs = plan.candidates[run.candidate].epochs
    stored = store.read(run.key, epochs) if store and epochs else None
    return EpochRange(cost, stored.last_epoch if stored and stored.last_epoch < (epochs or 0) else 0, epochs or 1)


def _assign_groups(plan: Plan, runs: list[PlannedRun], worker_count: int) -> list[list[PlannedRun]]:
    """Split the runs into groups. Runs that can share features are adjacent, and assigned to workers round-robin."""
    single_runs: list[list[PlannedRun]] = []
    sharing_groups: dict[Hashable, list[PlannedRun]] = {}
    for run in sorted(runs, key=plan.get_subset_id):
        if settings := plan.candidates[run.candidate].settings:
            sharing_groups.setdefault(
                (plan.get_subset_id(run), get_sharing_key(settings, SettingScope.STAGES)), []
            ).append(run)
        else:
            single_runs.append([run])
    round_size = worker_count * MAX_GROUP_SIZE
    rounds: list[list[PlannedRun]] = []
    for sharing_runs in sharing_groups.values():
        for start in range(0, len(sharing_runs), round_size):
            chunk = sharing_runs[start : start + round_size]
            if rounds and len(rounds[-1]) + len(chunk) <= round_size:
                rounds[-1] += chunk
            else:
                rounds.append(chunk)
    # Other estimators' costs are unknown, and often rise along the grid. Interleaving makes the first runs typical.
    single_runs = [single_runs[i] for i in np.argsort((np.arange(len(single_runs)) * _GOLDEN_RATIO) % 1)]
    return single_runs + [
        group for round_runs in rounds for i in range(worker_count) if (group := round_runs[i::worker_count])
    ]


@dataclass(frozen=True)
class _Task:
    """Trains a group in the local worker that receives it."""

    plan: Plan
    store: Store | None
    devices: tuple[str, ...]
    raise_errors: bool
    round_directory: Path
    sweep_run_count: int
    parent_pid: int
    #: None if all workers use the same device.
    lock_directory: Path | None

    def __call__(self, group: list[PlannedRun]) -> dict[int, RunResult]:
        epoch_counts = np.memmap(self.round_directory / "epochs", np.int64, "r+")

        def report_epoch(run: RunRecord, epochs: int) -> None:
            epoch_counts[run.index] = epochs

        runner_class = get_runner_class(self.plan, group)
        runner = runner_class(self.plan, self.store, self.raise_errors, report_epoch, self.sweep_run_count)
        with divide_memory(len(self.devices) if len(self.devices) > 1 else None):
            return runner.train(group, self._get_device())

    def _get_device(self) -> str:
        if self.lock_directory is None:
            return self.devices[0]
        # A worker thread ends with its round. A worker process is reused, and keeps its CUDA context.
        directory = self.round_directory if os.getpid() == self.parent_pid else self.lock_directory
        return _claim_device(self.devices, directory, threading.get_ident())[0]


def _train_locally(task: _Task, groups: list[list[PlannedRun]]) -> Iterator[dict[int, RunResult]]:
    """Yield each group's results. If a worker process is killed, submit the unfinished groups again."""
    pending_groups, failure_count = {group[0].index: group for group in groups}, 0
    while pending_groups:
        try:
            for run_results in _create_parallel(task)(
                [joblib.delayed(task)(group) for group in pending_groups.values()]
            ):
                for index in run_results:
                    pending_groups.pop(index, None)
                failure_count = 0
                yield run_results
        except TerminatedWorkerError as error:
            failure_count += 1
            if failure_count == _MAX_ATTEMPTS:
                raise RuntimeError(
                    f"A worker process was killed {_MAX_ATTEMPTS} consecutive times, probably for lack of memory. "
                    "Lower n_jobs or the estimator's cache_size. The runs in the store will be reused."
                ) from error


def _create_parallel(task: _Task) -> joblib.Parallel:
    backend = get_active_backend()[0]
    # The other backends cannot yield results as they arrive. With one job, loky runs on the calling thread.
    return joblib.Parallel(
        1 if isinstance(backend, SequentialBackend) else len(task.devices),
        None if backend.supports_return_generator else "loky",
        return_as="generator_unordered",
        batch_size=1,
        initializer=initialize_worker,
        initargs=(task.parent_pid, task.devices, limit_spin_count),
    )


@cache
def _get_lock_directory(devices: tuple[str, ...]) -> Path:
    """Return the directory of these devices' lock files. It outlives a sweep, as worker processes do."""
    directory = tempfile.mkdtemp(prefix="skdd-")
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return Path(directory)


@cache
def _claim_device(devices: tuple[str, ...], directory: Path, thread_id: int) -> tuple[str, BaseFileLock]:
    """Lock a device for a worker's thread. The lock ends with the process, so a replacement finds the device free."""
    for index in cycle(range(len(devices))):
        lock = FileLock(directory / f"device-{index}.lock", thread_local=False)
        with suppress(Timeout):
            lock.acquire(timeout=0.05)
            return devices[index], lock
    raise AssertionError
