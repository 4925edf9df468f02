"""The training loop, which advances a group of runs together on one device. A single fit is a group of one run."""

import gc
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial

import torch

from skdd._storage.records import RunState
from skdd._training import cpu
from skdd._training.cost import estimate_run_bytes
from skdd._training.devices import MemoryBudget, disable_outer_modes, is_out_of_memory, use_deterministic_kernels
from skdd._training.feature_cache import FeatureCache, SharedBatchLoader, create_batch_loaders
from skdd._training.history import MissingScoresError, has_scores
from skdd._training.run import Run
from skdd._utils.compat import raise_recompile_limit
from skdd._utils.progress import print_notice

MAX_GROUP_SIZE = 8
SAVE_EVERY_SECONDS = 50.0
# With `stop_at_first_save`, training lasts at least this many times as long as its setup.
TRAINING_PER_SETUP = 10
_GPU_READBACK_INTERVAL_EPOCHS = 8
_MAX_MEMORY_DIVISOR = 64
# The weights of the runs that evaluate together. Their fused copies take up to four times as much.
_EVALUATION_GROUP_BYTES = 64 * 2**20
# Closed runs hold reference cycles, and a garbage collection takes 0.1 s. So it waits for this much memory.
_MAX_UNCOLLECTED_BYTES = 32 * 2**20

Task = Callable[[], None]


class Job:
    """Creates one run for the trainer, and receives its events."""

    #: Set by the trainer once a callback has read a skipped score. No checkpoint that lacks one may then be used.
    needs_every_score = False

    def can_resume_from(self, state: RunState) -> bool:
        return not self.needs_every_score or all(map(has_scores, state.history))

    def create_run(self) -> Run:
        """Build the run, from its latest checkpoint. It is called again after an out-of-memory error."""
        raise NotImplementedError

    def report_progress(self, run: Run) -> None:
        """Called when new scores have been read."""

    def save_run(self, run: Run) -> None:
        """Called between epochs about once a minute, and after the last epoch."""

    def finish_run(self, run: Run) -> None:
        """Called after ``on_train_end``."""

    def handle_error(self, error: Exception) -> None:
        """Record the run's error, or raise it to end all runs."""
        raise error


def train_jobs(
    jobs: list[Job],
    device: torch.device,
    stop_at_first_save: bool = False,
    sweep_run_count: int = 1,
    keep_heap: bool = False,
) -> None:
    """Train the run of each job.

    After an out-of-memory error, the unfinished runs restart in smaller groups, and then with a smaller cache and
    smaller inference batches. `sweep_run_count` decides how runs share a CPU's cores. `keep_heap` keeps freed memory in
    the process, so that a following `predict` has no page faults.
    """
    allocator_settings = cpu.retain_freed_memory() if device.type == "cpu" else nullcontext()
    with disable_outer_modes(), torch.enable_grad(), use_deterministic_kernels(device), allocator_settings:
        pending_jobs, max_size, divisor = list(jobs), MAX_GROUP_SIZE, 1
        while pending_jobs:
            group = _RunGroup(pending_jobs, device, sweep_run_count)
            try:
                group.create_runs(max_size)
                if not group.train_runs(divisor, stop_at_first_save):
                    return
            except MissingScoresError:
                print_notice(
                    "A callback reads a score that eval_every has skipped, so training starts again and evaluates "
                    "every epoch. Set eval_every=1 to avoid that."
                )
                # Otherwise the next call could resume from the same checkpoint again.
                stop_at_first_save = False
                for job in pending_jobs:
                    job.needs_every_score = True
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                if group.size > 1:
                    max_size = group.size // 2
                elif divisor < _MAX_MEMORY_DIVISOR:
                    divisor *= 4
                else:
                    advice = "A single run does not fit in memory. Lower batch_size or width, or use smaller images."
                    pending_jobs.pop(0).handle_error(MemoryError(f"{advice} ({error})"))
                    max_size, divisor = MAX_GROUP_SIZE, 1
            finally:
                group.close(keep_heap and not pending_jobs)


class _RunGroup:
    """The runs that are in memory together. It removes a job from `pending_jobs` once its run finishes or fails."""

    _uncollected_bytes = 0

    def __init__(self, pending_jobs: list[Job], device: torch.device, sweep_run_count: int) -> None:
        self._pending_jobs, self._device, self._sweep_run_count = pending_jobs, device, sweep_run_count
        self._pool = cpu.ThreadPool()
        self._jobs: dict[Run, Job] = {}
        #: The number of runs that were created, including one whose creation raised.
        self.size = 0
        self._step_concurrency: dict[Run, int] = {}
        # The time of each run's tasks since its scores were last read.
        self._run_seconds: dict[Run, float] = defaultdict(float)
        self._allocated_bytes: dict[int, int] = {}
        self._fatal_error: Exception | None = None
        self._start_time = time.perf_counter()

    def create_runs(self, max_size: int) -> None:
        """Create the runs of up to `max_size` pending jobs, as far as memory allows."""
        budget = MemoryBudget.from_free_memory(self._device)
        for job in list(self._pending_jobs):
            self.size = len(self._jobs) + 1
            try:
                run = job.create_run()
            except Exception as error:
                self._fail_job(job, error)
                continue
            self._jobs[run] = job
            if job.needs_every_score:
                run.evaluate_every_epoch()
            self._update_concurrency(run)
            self._allocated_bytes[id(run)] = sum(4 * weight.nbytes for weight in run.network.module.parameters())
            self._allocated_bytes[id(run.spec.samples)] = run.spec.samples.X.nbytes
            if len(self._jobs) in (max_size, len(self._pending_jobs)):
                break
            # The next run is assumed to be as large as this one.
            run_bytes = estimate_run_bytes(run)
            if not budget.try_reserve(run_bytes) or run_bytes > budget.available_bytes:
                break

    def _update_concurrency(self, run: Run) -> None:
        concurrency = self._pool.get_step_concurrency(run.cost, run.spec.resolved.batch_size, self._sweep_run_count)
        self._step_concurrency[run] = concurrency if concurrency > 1 and run.can_train_in_thread() else 1

    def train_runs(self, memory_divisor: int, stop_at_first_save: bool) -> bool:
        """Train the runs epoch by epoch. Returns False if `stop_at_first_save` left some unfinished."""
        self._finish_done_runs()
        if not self._jobs:
            return True
        with ExitStack() as stack:
            if self._device.type == "cuda":
                stack.enter_context(torch.cuda.device(self._device))
            if any(run.steps.compiles for run in self._jobs):
                stack.enter_context(raise_recompile_limit())
            readback_time = time.perf_counter()
            loaders = self._create_loaders(memory_divisor)
            save_time = time.perf_counter()
            min_seconds = TRAINING_PER_SETUP * (save_time - self._start_time) if stop_at_first_save else 0
            while self._jobs:
                for loader in loaders:
                    with self._isolate_errors(*loader.runs):
                        self._train_epoch(loader)
                if not self._collect_scores(readback_time, loaders):
                    continue
                self._finish_done_runs()
                if self._jobs and time.perf_counter() - save_time > max(SAVE_EVERY_SECONDS, min_seconds):
                    for run, job in self._jobs.items():
                        job.save_run(run)
                    # A run without checkpoints would lose its progress, so it trains to the end.
                    if stop_at_first_save and all(run.resumable for run in self._jobs):
                        return False
                    save_time = time.perf_counter()
                readback_time = time.perf_counter()
        return True

    def _create_loaders(self, memory_divisor: int) -> list[SharedBatchLoader]:
        has_cache = memory_divisor < _MAX_MEMORY_DIVISOR
        cache_sizes = [run.spec.settings.cache_size for run in self._jobs] if has_cache else [0.0]
        loaders = []
        with self._isolate_errors(*self._jobs):
            budget = MemoryBudget.from_cache_sizes(cache_sizes, self._device, memory_divisor)
            loaders = create_batch_loaders(list(self._jobs), budget, self._pool)
        if any(run.is_compute_bound for run in self._jobs):
            cpu.return_freed_memory()
        return loaders

    def _train_epoch(self, loader: SharedBatchLoader) -> None:
        """Train and evaluate one epoch of the loader's runs with the fewest epochs, so that resumed runs align."""
        active_runs = [run for run in loader.runs if run in self._jobs]
        if not active_runs:
            return
        epoch = min(run.epoch for run in active_runs)
        # The longest tasks start first, so that the threads finish together.
        runs = sorted(
            (run for run in active_runs if run.epoch == epoch), key=lambda run: run.spec.settings.freeze_level
        )
        self._call_for_runs(runs, Run.begin_epoch)
        # A callback may have added code that is not thread-safe.
        for run in (run for run in runs if run.dispatcher.may_mutate_module):
            self._update_concurrency(run)
        thread_counts = {run: self._pool.get_threads_per_step(self._step_concurrency[run]) for run in runs}
        for group in loader.iter_batch_groups(epoch + 1, _get_input_levels(runs)):
            self._run_tasks([(run, thread_counts[run], partial(run.train_batches, group)) for run in runs])
        self._evaluate_runs([run for run in runs if run.needs_evaluation], loader)

    def _evaluate_runs(self, runs: list[Run], loader: SharedBatchLoader) -> None:
        # Separate groups would each recompute the features that are not cached.
        is_cached = all(cache.is_cached(run.cache_level) for run in runs for cache in loader.caches.values())
        for evaluation_group in _split_evaluation_groups(runs) if is_cached else [runs]:
            for split_name, cache in loader.caches.items():
                self._evaluate_split(evaluation_group, split_name, cache)
            self._call_for_runs(evaluation_group, Run.end_evaluation)

    def _evaluate_split(self, runs: list[Run], split_name: str, cache: FeatureCache) -> None:
        chunks = cache.list_chunks()
        # The features of this many chunks are in memory at once.
        stride = self._pool.get_chunk_stride() if any(run.is_compute_bound for run in runs) else 1
        for first in range(0, len(chunks), stride):
            selected = chunks[first : first + stride]
            inputs = cache.get_chunks(selected, _get_input_levels(runs))
            if split_name == "train" and not first:
                self._call_for_runs(runs, Run.begin_evaluation, inputs[0])
            tasks: list[tuple[Run, int | None, Task]] = []
            for run in runs:
                threads = self._pool.get_threads_per_chunk(len(chunks) * self._step_concurrency[run])
                for chunk in zip(selected, inputs, strict=True):
                    task = partial(run.evaluate_chunk, split_name, *chunk)
                    tasks.append((run, threads if run.evaluates_in_threads else None, task))
            self._run_tasks(tasks)
        self._call_for_runs(runs, Run.end_split, split_name)

    def _collect_scores(self, readback_time: float, loaders: list[SharedBatchLoader]) -> bool:
        """Read the scores since `readback_time`, and return True. On a GPU, that is deferred for a few epochs."""
        runs = [run for run in self._jobs if run.pending_epoch_count]
        interval = _GPU_READBACK_INTERVAL_EPOCHS if self._device.type == "cuda" else 1
        is_due = any(run.is_done or run.dispatcher.callbacks or run.pending_epoch_count >= interval for run in runs)
        if not is_due and time.perf_counter() - readback_time < 1:
            return False
        for run in runs:
            run.context.synchronize()
        # GPU calls are asynchronous, so all of their time is divided equally among the runs.
        run_seconds = {run: self._run_seconds[run] * (self._device.type == "cpu") for run in runs}
        epoch_count = sum(run.pending_epoch_count for run in runs) or math.inf
        shared_seconds = (time.perf_counter() - readback_time - sum(run_seconds.values())) / epoch_count
        loaders_by_run = {run: loader for loader in loaders for run in loader.runs}
        for run in runs:
            seconds = run_seconds[run] / run.pending_epoch_count + shared_seconds
            evaluate = partial(self._evaluate_runs, [run], loaders_by_run[run])
            self._call_for_runs([run], Run.collect_scores, seconds, evaluate)
        self._run_seconds.clear()
        for run in runs:
            if run in self._jobs:
                self._jobs[run].report_progress(run)
        return True

    def _finish_done_runs(self) -> None:
        for run in [run for run in self._jobs if run.is_done]:
            # Save first, because a callback may load earlier weights in `on_train_end`.
            self._jobs[run].save_run(run)
            with self._isolate_errors(run):
                run.end_training()
            if run in self._jobs:
                run.close()
                job = self._jobs.pop(run)
                self._pending_jobs.remove(job)
                job.finish_run(run)

    def _call_for_runs(self, runs: list[Run], method: Callable[..., None], *arguments: object) -> None:
        for run in runs:
            self._run_task(run, partial(method, run, *arguments))

    def _run_task(self, run: Run, task: Task) -> None:
        """Run and time a task on the calling thread, unless `run` has failed."""
        if run in self._jobs:
            with self._isolate_errors(run):
                self._run_seconds[run] += _measure_seconds(task)

    def _run_tasks(self, tasks: list[tuple[Run, int | None, Task]]) -> None:
        """Run each task with its thread count. Concurrent tasks share the elapsed time in proportion to their own."""
        for thread_count in dict.fromkeys(count for _, count, _ in tasks):
            selected = [(run, task) for run, count, task in tasks if count == thread_count and run in self._jobs]
            if self._pool.get_concurrency(thread_count) == 1:
                for run, task in selected:
                    self._run_task(run, task)
                continue
            start_time = time.perf_counter()
            timed_tasks = [partial(_measure_seconds_or_get_error, task) for _, task in selected]
            results = self._pool.run_tasks(timed_tasks, thread_count)
            busy_seconds = sum(result for result in results if isinstance(result, float)) or math.inf
            scale = (time.perf_counter() - start_time) / busy_seconds
            for (run, _), result in zip(selected, results, strict=True):
                with self._isolate_errors(run):
                    if isinstance(result, Exception):
                        raise result
                    self._run_seconds[run] += result * scale

    @contextmanager
    def _isolate_errors(self, *runs: Run) -> Iterator[None]:
        """Fail only `runs` if the block raises, so that the other runs continue."""
        try:
            yield
        except Exception as error:
            if error is self._fatal_error or is_out_of_memory(error):
                raise
            for run in runs:
                if run in self._jobs:
                    run.close()
                    self._fail_job(self._jobs.pop(run), error)

    def _fail_job(self, job: Job, error: Exception) -> None:
        if is_out_of_memory(error):
            raise error
        try:
            job.handle_error(error)
        except Exception as fatal_error:
            self._fatal_error = fatal_error
            raise
        self._pending_jobs.remove(job)

    def close(self, keep_heap: bool) -> None:
        """Close the runs and free their memory, which decides the size of the next group."""
        self._pool.close()
        while self._jobs:
            self._jobs.popitem()[0].close()
        self._run_seconds.clear()
        self._step_concurrency.clear()
        _RunGroup._uncollected_bytes += sum(self._allocated_bytes.values())
        if self._device.type == "cuda" or _RunGroup._uncollected_bytes > _MAX_UNCOLLECTED_BYTES:
            _RunGroup._uncollected_bytes = 0
            gc.collect()
            if not keep_heap:
                cpu.return_freed_memory()
        if self._device.type == "cuda":
            torch.cuda.empty_cache()


def _get_input_levels(runs: list[Run]) -> set[float]:
    return {level for run in runs for level in run.input_levels}


def _split_evaluation_groups(runs: list[Run]) -> list[list[Run]]:
    """Split `runs` into consecutive groups whose fused weights fit in memory together."""
    groups: list[list[Run]] = []
    group_bytes = 0
    for run in runs:
        if not groups or group_bytes + run.fused_bytes > _EVALUATION_GROUP_BYTES:
            groups, group_bytes = [*groups, []], 0
        groups[-1].append(run)
        group_bytes += run.fused_bytes
    return groups


def _measure_seconds(task: Task) -> float:
    start_time = time.perf_counter()
    task()
    return time.perf_counter() - start_time


def _measure_seconds_or_get_error(task: Task) -> float | Exception:
    try:
        return _measure_seconds(task)
    except Exception as error:
        return error
