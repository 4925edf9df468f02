"""The skorch side of a run: the net with its module, criterion, optimizer and history, and its callbacks."""

import copy
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, Literal, Self

import numpy as np
import torch
from skorch import NeuralNet, NeuralNetClassifier, callbacks
from torch import Tensor, nn

from skdd._config.settings import Precision
from skdd._data.transforms import Preprocessing
from skdd._training import cpu
from skdd._training.devices import get_auto_precision, should_use_bf16, use_deterministic_kernels
from skdd._training.inference import apply_stages, concatenate_chunks, infer_chunks
from skdd.backbones import extract_logits

_MIN_BATCH_SIZE = 32


class SkorchAdapter(NeuralNetClassifier):
    """The net that callbacks receive, and that predicts. A `Run` replaces its training loop.

    Its labels are class indices, and its X is flat rows or channels-last images before `preprocessing`.
    """

    preprocessing: Preprocessing
    precision: Precision | Literal["auto"]
    #: The multiply-adds of one sample's forward pass.
    mac_count: int = 0
    #: In a sweep, the run's value for each key of the grid, and its "repeat" and "split". Empty in a single fit.
    run_params: dict[str, Any]
    module_: nn.Module
    device: Any
    #: Whether `max_epochs` has been read, so that the run's early epochs may depend on it.
    depends_on_max_epochs = False

    @property
    def max_epochs(self) -> int:
        self.depends_on_max_epochs = True
        return self.__dict__["max_epochs"]

    @max_epochs.setter
    def max_epochs(self, epochs: int) -> None:
        self.__dict__["max_epochs"] = epochs

    def initialize(self) -> Self:
        super().initialize()
        self.depends_on_max_epochs = False
        self._initial_attribute_names = {*vars(self), "_initial_attribute_names"} - {"lr"}
        return self

    def get_default_callbacks(self) -> list[Any]:
        return []

    def get_all_learnable_params(self) -> Iterator[tuple[str, nn.Parameter]]:
        return ((name, weight) for name, weight in super().get_all_learnable_params() if weight.requires_grad)

    def infer(self, x: Tensor, forward: Callable[[Tensor], Any] | None = None, **fit_params: Any) -> Any:
        """skorch's forward pass. `forward` replaces `module_` in it, so that `x` can be cached features."""
        net = self if forward is None else SimpleNamespace(module_=forward, device=self.device)
        return NeuralNet.infer(net, x, **fit_params)

    def get_loss(self, y_pred: Tensor, y_true: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """The criterion's value for the logits `y_pred`. NLLLoss gets log-probabilities."""
        y_pred = y_pred.log_softmax(1) if isinstance(self.criterion_, nn.NLLLoss) else y_pred
        return NeuralNet.get_loss(self, y_pred, y_true, *args, **kwargs)

    def fit_loop(self, *args: Any, **kwargs: Any) -> None:
        raise TypeError(
            "net_ is trained by its estimator. Call the estimator's partial_fit, or fit with warm_start=True."
        )

    def get_mutable_attributes(self) -> dict[str, Any]:
        """`lr`, and the attributes that callbacks have added."""
        return {name: value for name, value in vars(self).items() if name not in self._initial_attribute_names}

    def get_optimizer_tensors(self) -> list[Tensor]:
        values = (value for entry in self.optimizer_.state.values() for value in entry.values())
        return [value for value in values if isinstance(value, Tensor)]

    def summarize_step_settings(self) -> Any:
        """What a CUDA graph holds constant: the criterion, the trainable mask, and the optimizer except its rates."""
        groups = [group | {"lr": None, "params": list(group["params"])} for group in self.optimizer_.param_groups]
        addresses = [tensor.data_ptr() for tensor in self.get_optimizer_tensors()]
        mask = [weight.requires_grad for weight in self.module_.parameters()]
        clipping = [dict(vars(each)) for _, each in self.callbacks_ if type(each) is callbacks.GradientNormClipping]
        return self.criterion_, self.optimizer_, groups, addresses, mask, clipping

    def forward_iter(self, X: Any, training: bool = False, device: Any = "cpu") -> Iterator[Tensor]:
        X = X.X if isinstance(X, torch.utils.data.Dataset) else X  # type: ignore[attr-defined]
        module_device = torch.device(self.device)
        if any(module.training for module in self.module_.modules()):
            self.module_.eval()
        bf16, remaining_count = self._should_predict_in_bf16(len(X), module_device), len(X)
        if X.ndim == 2 and len(X) < _MIN_BATCH_SIZE:
            # BLAS rounds differently for small batches. Pad, so that logits do not depend on the batch size.
            X = X[np.arange(_MIN_BATCH_SIZE) % len(X)]
        if isinstance(X, Tensor):
            # A tensor is a batch that a callback received, and is already preprocessed.
            with use_deterministic_kernels(module_device):
                outputs: Any = [apply_stages([self.module_], X, bf16)]
        else:
            outputs = infer_chunks([self.module_], self.preprocessing, X, module_device, bf16)
        for output in outputs:
            logits = extract_logits(output)[:remaining_count]
            remaining_count -= len(logits)
            yield logits.float().to(device)

    def _should_predict_in_bf16(self, n_samples: int, device: torch.device) -> bool:
        precision = get_auto_precision(device) if self.precision == "auto" else self.precision
        if precision != "bf16-if-large":
            return precision == "bf16"
        # For a few samples, casting the weights would take longer than bf16 saves.
        shape = self.preprocessing.shape
        is_faster = cpu.should_fuse_once(shape, n_samples, device) and should_use_bf16(shape, self.mac_count)
        return is_faster and cpu.is_library_code(self.module_)

    def compute_logits(self, X: np.ndarray) -> np.ndarray:
        return concatenate_chunks(self.forward_iter(X, device=self.device), len(X)).cpu().numpy()

    def move_to(self, device: torch.device) -> None:
        if device != torch.device(self.device):
            self.module_.to(device)
            self.device = str(device)

    def __getstate__(self) -> dict[str, Any]:
        """The state on the CPU, so that it loads on any machine, without callbacks, which may hold files or data."""
        state: dict[str, Any] = self.__dict__ | {"callbacks": None, "callbacks_": [], "device": "cpu"}
        # The optimizer also holds the parameters of adapters that have been merged.
        optimized = [weight for group in self.optimizer_.param_groups for weight in group["params"]]
        cpu_copies = {
            id(tensor): nn.Parameter(tensor.cpu(), tensor.requires_grad)
            if isinstance(tensor, nn.Parameter)
            else tensor.cpu()
            for tensor in (
                *self.module_.parameters(),
                *self.module_.buffers(),
                *optimized,
                *self.get_optimizer_tensors(),
            )
            if tensor.device.type != "cpu"
        }
        return copy.deepcopy(state, cpu_copies) if cpu_copies else state

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
