"""A run's training step and evaluation step, which run eagerly, compiled, or as CUDA graphs."""

import warnings
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from skdd._config.run_spec import ResolvedSettings, RunSpec, is_evaluation_epoch
from skdd._training import cpu
from skdd._training.callbacks import CallbackDispatcher
from skdd._training.context import ExecutionContext, is_helper_thread
from skdd._training.cuda_graphs import CudaGraphs
from skdd._training.devices import StageModule, is_out_of_memory, use_autocast
from skdd._utils.compat import has_hooks, silence_capturable_warning
from skdd._utils.snapshots import MutationDetector
from skdd.backbones import StagedModel, extract_logits

# Forward passes of a 32x32 image. They take about ten minutes on an H100, where compiling takes two and saves a fifth.
_MIN_PASSES_TO_COMPILE = 3e7

Batch = tuple[Tensor, Tensor]


class StepExecutor:
    """Executes the steps of one run through its net's `infer` and `get_loss`."""

    def __init__(
        self,
        dispatcher: CallbackDispatcher,
        network: StagedModel,
        resolved: ResolvedSettings,
        context: ExecutionContext,
        compiles: bool,
        is_compute_bound: bool,
    ) -> None:
        self._dispatcher, self._net, self._network, self._resolved = dispatcher, dispatcher.net, network, resolved
        self._device = torch.device(self._net.device)
        self._context, self.compiles = context, compiles
        self._stages: list[StageModule] = []
        self._compiled_stages = self._stages
        self._fused_stages: list[StageModule] | None = None
        # A user's module may repeat its forward pass during the backward pass, where torch's kernels would apply.
        replaces_kernels = is_compute_bound and not compiles and len(network.shape) == 3
        replaces_kernels = replaces_kernels and cpu.is_library_code(network.module)
        self._replace_kernels = cpu.KernelInterceptor().intercept_forward_pass if replaces_kernels else nullcontext
        self.graphs = CudaGraphs(context, self._create_detector, self._list_mutable_tensors)
        self._learning_rates: list[Tensor] = []
        self._callback_batch: Batch | None = None
        if dispatcher.batch_callbacks:
            self.graphs.disable("a callback needs each batch")

    def set_stages(self, stages: list[StageModule]) -> None:
        """Set the stages that map a step's input to the logits."""
        self._stages = stages
        self._compiled_stages = [_CompiledStage(stage) for stage in stages] if self.compiles else stages
        self._fused_stages = None

    def begin_evaluation(self, example: Tensor | None) -> None:
        """Enter evaluation mode. With an `example` of the input, also fuse the stages."""
        self._network.set_mode(False)
        if example is None:
            return
        if self._fused_stages is None:
            self._fused_stages = cpu.fuse_stages(self._stages, example, self._resolved.precision == "bf16")
        self._fused_stages = [
            stage if isinstance(fused, cpu.FusedStage) and not fused.is_current() else fused
            for stage, fused in zip(self._stages, self._fused_stages, strict=True)
        ]

    def is_evaluation_thread_safe(self) -> bool:
        return all(map(cpu.is_library_code, self._fused_stages or self._stages))

    def end_evaluation(self) -> None:
        """Discard the fused weights, which the next training step makes out of date."""
        for stage in self._fused_stages or ():
            if isinstance(stage, cpu.FusedStage):
                stage.clear_cache()

    def upload_learning_rates(self) -> None:
        """Copy the learning rates to the device tensors that graphs read, or disable graphs for this optimizer.

        Outside a step the optimizer keeps Python floats, for callbacks and checkpoints.
        """
        optimizer = self._net.optimizer_
        if self.graphs.enabled and has_hooks(optimizer):
            self.graphs.disable("its optimizer or a weight has a hook")
        if self.graphs.enabled and not _is_capturable(optimizer):
            self.graphs.disable("its optimizer is not one of torch's with `capturable`, or fused SGD without dampening")
        if self.graphs.enabled and not self._learning_rates:
            # A checkpoint restores the step counts of an unfused optimizer to the host.
            for state in optimizer.state.values():
                state |= {name: value.to(self._device) for name, value in state.items() if isinstance(value, Tensor)}
        if self.graphs.enabled and (self._dispatcher.callbacks or not self._learning_rates):
            if not self._learning_rates:
                self._learning_rates = [torch.zeros((), device=self._device) for _ in optimizer.param_groups]
            for learning_rate, group in zip(self._learning_rates, optimizer.param_groups, strict=True):
                learning_rate.fill_(group["lr"])

    def train_batch(self, x: Tensor, y: Tensor, batch: Batch | None = None) -> Tensor:
        """Take a step on the stages' input `x`, and return the logits. Batch callbacks get `batch`."""
        self._callback_batch = batch
        logits = self.graphs.execute_step(self._train_step, x, y)
        self._callback_batch = None
        if self._dispatcher.has_step_scheduler:
            self._dispatcher.step_schedulers()
            self.upload_learning_rates()
        return logits

    def evaluate_batch(self, x: Tensor, y: Tensor) -> Tensor:
        """The logits, in a tensor that the next call may overwrite."""
        return self.graphs.execute_step(self._evaluate_step, x, y)

    def _forward_stages(self, stages: list[StageModule], x: Tensor) -> Tensor:
        with use_autocast(self._device, self._resolved.precision == "bf16"):
            for stage in stages:
                x = stage(x)
        return extract_logits(x).float()

    @torch.enable_grad()
    def _train_step(self, x: Tensor, y: Tensor) -> Tensor:
        self._net.optimizer_.zero_grad()
        self._network.set_mode(True)
        # A smaller last batch does not amortize a second compilation.
        stages = self._compiled_stages if len(x) == self._resolved.batch_size else self._stages
        with self._context.intercept_rng(), self._replace_kernels():
            logits = self._net.infer(x, forward=partial(self._forward_stages, stages))
        self._net.get_loss(logits, y, X=x, training=True).backward()
        self._network.mask_gradients()
        self._dispatcher.notify_grad_computed(self._callback_batch or (x, y))
        self._update_weights()
        self._network.restore_frozen_elements()
        return logits.detach()

    def _update_weights(self) -> None:
        """Call the optimizer's `step`. With graphs, it reads the learning rates from the device."""
        optimizer = self._net.optimizer_
        if not self.graphs.enabled:
            optimizer.step()
            return
        original_groups = [dict(group) for group in optimizer.param_groups]
        try:
            for group, learning_rate in zip(optimizer.param_groups, self._learning_rates, strict=True):
                group["lr"] = learning_rate
                if "capturable" in group:
                    # A capture needs this. An unfused optimizer also needs it to create its state on the device.
                    is_unfused_on_gpu = self._device.type == "cuda" and not group.get("fused")
                    group["capturable"] = self.graphs.is_capturing or is_unfused_on_gpu
            silence_capturable_warning(optimizer)
            optimizer.step()
        finally:
            for group, original in zip(optimizer.param_groups, original_groups, strict=True):
                group.update(original)

    @torch.no_grad()
    def _evaluate_step(self, x: Tensor, y: Tensor) -> Tensor:
        if not is_helper_thread():
            # A callback or a graph's warm-up step may have changed the mode since the evaluation began.
            self._network.set_mode(False)
        return self._net.infer(x, forward=partial(self._forward_stages, self._fused_stages or self._compiled_stages))

    def _create_detector(self) -> MutationDetector:
        return MutationDetector([self._net.module_, self._net.criterion_], [self._net], self._device)

    def _list_mutable_tensors(self) -> list[Tensor]:
        """The device tensors that a step may modify."""
        parameters = self._net.module_.named_parameters()
        frozen_ids = {id(weight) for name, weight in parameters if name in self._network.constant_names}
        tensors = [tensor for tensor in self._create_detector().tensors if id(tensor) not in frozen_ids]
        return tensors + self._net.get_optimizer_tensors()


def is_torch_optimizer(optimizer: torch.optim.Optimizer) -> bool:
    return type(optimizer).__module__.startswith("torch.optim.")


def _is_capturable(optimizer: torch.optim.Optimizer) -> bool:
    """Whether a graph can hold the optimizer's step, with learning rates that are read from the device."""
    return is_torch_optimizer(optimizer) and all(
        group.get("fused") and not group["dampening"]
        if isinstance(optimizer, torch.optim.SGD)
        else "capturable" in group and (group.get("fused") or all(weight.is_cuda for weight in group["params"]))
        for group in optimizer.param_groups
    )


def should_compile(spec: RunSpec, shape: tuple[int, ...], device: torch.device) -> bool:
    """Whether a run on inputs of `shape` amortizes compilation. Steps on flat rows are too small for that."""
    if device.type != "cuda" or len(shape) != 3:
        return False
    epochs, n_train, n_val = spec.settings.epochs, len(spec.y), 0 if spec.y_val is None else len(spec.y_val)
    evaluation_count = int(np.sum(is_evaluation_epoch(np.arange(1, epochs + 1), spec.settings.eval_every)))
    pass_count = 3 * epochs * n_train + evaluation_count * (n_train + n_val)
    return pass_count * shape[1] * shape[2] / 32**2 >= _MIN_PASSES_TO_COMPILE


class _CompiledStage:
    """A stage under torch.compile, which runs eagerly if the compiler fails.

    Stages are compiled one by one, so that runs at every freeze level share the compiled code.
    """

    def __init__(self, stage: StageModule) -> None:
        self._stage, self._call = stage, _get_compiled_call()

    def __call__(self, x: Tensor) -> Any:
        try:
            return self._call(self._stage, x)
        except RuntimeError as error:
            if self._call is _call_stage or is_out_of_memory(error):
                raise
            self._call = _call_stage
            output = self._stage(x)
            warnings.warn(f"torch.compile failed, so a stage runs uncompiled: {error}", stacklevel=2)
            return output


def _call_stage(stage: StageModule, x: Tensor) -> Any:
    return stage(x)


@cache
def _get_compiled_call() -> Callable[..., Any]:
    return torch.compile(_call_stage, dynamic=False)
