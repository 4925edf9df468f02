"""Uses of other libraries' private names. Those of the tracer, the sync guard and scorers are in their files."""

import copy
from contextlib import AbstractContextManager, suppress
from typing import Any

import torch
from sklearn.base import clone
from sklearn.utils import _safe_indexing
from torch import Tensor


def take_rows(X: Any, rows: Any) -> Any:
    """Rows of an array, a frame, a sparse matrix or a list."""
    return _safe_indexing(X, rows)


def has_cpu_bf16() -> bool:
    """Whether it has the instructions, and torch may use them. Without those, bf16 is slower than float32."""
    return (
        torch.backends.mkldnn.is_available()
        and torch.cpu._is_avx512_bf16_supported()
        and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    )


def has_custom_forward(module: torch.nn.Module) -> bool:
    """Whether a call runs more than the class's code: an instance's `forward`, its hooks, or global hooks."""
    module_globals = torch.nn.modules.module
    tables = module_globals._global_forward_hooks, module_globals._global_forward_pre_hooks
    hooks = module._forward_hooks, module._forward_pre_hooks, module._backward_hooks, module._backward_pre_hooks
    return any((*hooks, *tables)) or "forward" in vars(module)


def raise_recompile_limit() -> AbstractContextManager[Any]:
    """Let Dynamo compile many variants of a function. After 8, it would run it eagerly with only a log line."""
    return torch._dynamo.config.patch(recompile_limit=4096, accumulated_recompile_limit=4096)


def end_broken_capture(device: int, pool: Any) -> None:
    """Tell the allocator that a failed capture is over, or it never again frees a tensor that two streams have used.

    Torch does that itself from pytorch/pytorch#180395 on, and then reports that there is nothing to end.
    """
    with suppress(RuntimeError):
        torch._C._cuda_endAllocateToPool(device, pool)


def has_hooks(optimizer: torch.optim.Optimizer) -> bool:
    """Whether Python code runs at each step of the optimizer, or at each gradient of its weights."""
    weights = (weight for group in optimizer.param_groups for weight in group["params"])
    has_weight_hooks = any(weight._backward_hooks or weight._post_accumulate_grad_hooks for weight in weights)
    # An optimizer that wraps another often skips torch's `__init__`, which makes these tables.
    return has_weight_hooks or any(
        getattr(optimizer, f"_optimizer_step_{when}_hooks", None) for when in ("pre", "post")
    )


def silence_capturable_warning(optimizer: torch.optim.Optimizer) -> None:
    """Keep an optimizer with ``capturable=True`` from warning about the eager steps that precede a capture."""
    optimizer._warned_capturable_if_run_uncaptured = True


def get_module_attributes(module: torch.nn.Module) -> dict[str, Any]:
    """A module's own attributes and forward hooks, without torch's bookkeeping."""
    bookkeeping = vars(torch.nn.Module())
    settings = {name: value for name, value in vars(module).items() if name not in bookkeeping}
    return settings | {"hooks": [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]}


def bind_state_dict(weights: Any, state: dict[str, Tensor]) -> Any:
    """A copy of one of torchvision's named weights, which gives `state` and opens no file."""
    bound = object.__new__(type(weights))
    vars(bound).update(vars(weights), get_state_dict=lambda *_, **__: state)
    return bound


def copy_metadata_requests(source: Any, target: Any) -> None:
    """Carry over what sklearn's `clone` keeps besides the parameters: the metadata requests."""
    if hasattr(source, "_metadata_request"):
        target._metadata_request = clone(source._metadata_request, safe=False)


def check_sklearn_parameters(estimator: Any) -> None:
    """Run the checks that sklearn's estimators make at the start of `fit`, on nested ones too."""
    for part in (estimator, *estimator.get_params().values()):
        if hasattr(part, "_parameter_constraints") and not isinstance(part, type):
            part._validate_params()


def get_params_with_opaque(estimator: Any, name: str) -> dict[str, Any]:
    """Return the deep parameters of `estimator`, without those of its parameter `name`.

    Some of torchvision's transforms have a `get_params` method, so scikit-learn would mistake them for estimators.
    """
    stripped = copy.copy(estimator)
    setattr(stripped, name, None)
    return stripped.get_params() | {name: getattr(estimator, name)}
