"""Replaying a run's steps as CUDA graphs, where that gives the result of the eager step."""

import warnings
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from skdd._training.context import CudaExecutionContext
from skdd._training.devices import is_out_of_memory
from skdd._utils.hashing import compute_content_hash
from skdd._utils.rng import get_python_draw_count
from skdd._utils.snapshots import MutationDetector

Step = Callable[[Tensor, Tensor], Tensor]

# Relative to the eager result. Adam's first update is the gradient's sign, which rounding can flip near zero.
_OUTPUT_TOLERANCE, _UPDATE_TOLERANCE = 0.02, 0.25
_ATEN = torch.ops.aten
_SYNCHRONIZING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class CudaGraphs:
    """A run's graphs, one per step function and batch shape.

    A replay runs kernels and no Python code. So the first step of each kind runs eagerly, and must change neither the
    host's random generators nor the objects that `create_detector` tracks. The second step is captured, and its replay
    is compared with the eager result. `list_tensors` returns the tensors that a step may modify.
    """

    def __init__(
        self, context: Any, create_detector: Callable[[], MutationDetector], list_tensors: Callable[[], list[Tensor]]
    ) -> None:
        self.context: CudaExecutionContext = context
        self.enabled = context.supports_graphs
        self.is_capturing = False
        self._create_detector, self._list_tensors = create_detector, list_tensors
        self._observed: set[Hashable] = set()
        self._graphs: dict[Hashable, tuple[Callable[[], None], Tensor, Tensor, Tensor]] = {}

    @property
    def is_in_use(self) -> bool:
        return self.enabled and bool(self._observed)

    def execute_step(self, step: Step, x: Tensor, y: Tensor) -> Tensor:
        """Return ``step(x, y)``, in a tensor that the next call may overwrite."""
        key = (step.__name__, x.shape)
        if self.enabled and key not in self._observed:
            self._observed.add(key)
            detector, generators = self._create_detector(), self._hash_host_generators()
            if detector.limitation:
                self.disable(f"its Python state cannot be tracked ({detector.limitation})")
            output = step(x, y)
            if self.enabled and (detector.has_changed() or self._hash_host_generators() != generators):
                self.disable(
                    "a step changes Python objects or draws on the host, so a replay differs from the eager step"
                )
            return output
        if self.enabled and key not in self._graphs:
            try:
                self._graphs[key] = self._capture_step(step, x.clone(), y.clone())
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                reason = str(error).strip().partition("\n")[0]
                self.disable(f"it cannot be captured ({reason})")
        if not self.enabled:
            return step(x, y)
        replay, static_x, static_y, output = self._graphs[key]
        static_x.copy_(x)
        static_y.copy_(y)
        replay()
        return output

    def _hash_host_generators(self) -> str:
        host = torch.get_rng_state() if self.context.generator.device.type == "cuda" else None
        return compute_content_hash(generators=(get_python_draw_count(), host))

    def disable(self, reason: str | None = None) -> None:
        """Train eagerly from now on. All graphs go, because destroying one can free memory that the others use."""
        if self.enabled and reason:
            warnings.warn(f"This model trains without CUDA graphs, which is slower: {reason}.", stacklevel=2)
        self.enabled = False
        self.context.synchronize()
        self._graphs.clear()

    @torch.no_grad()
    def _capture_step(self, step: Step, x: Tensor, y: Tensor) -> tuple[Callable[[], None], Tensor, Tensor, Tensor]:
        """Capture and verify a step, and undo its effects. Returns the replay and its input and output tensors."""
        before = {tensor: tensor.clone() for tensor in self._list_tensors()}
        random_state = self.context.generator.get_state()

        def restore_state() -> None:
            for tensor, value in before.items():
                tensor.copy_(value)
            self.context.generator.set_state(random_state)

        try:
            with SyncGuard("cuda"):
                expected = step(x, y).clone()
            updates = {tensor: tensor - before[tensor] for tensor in before if tensor.is_floating_point()}
            restore_state()
            self.is_capturing = True
            replay, output = self.context.capture(lambda: step(x, y))
            restore_state()
            replay()
            if _has_mismatch([output], [expected], _OUTPUT_TOLERANCE) or _has_mismatch(
                [tensor - before[tensor] for tensor in updates], list(updates.values()), _UPDATE_TOLERANCE
            ):
                raise RuntimeError("its replay differs from the eager step")
        finally:
            self.is_capturing = False
            restore_state()
        return replay, x, y, output


def _has_mismatch(actual: list[Tensor], expected: list[Tensor], tolerance: float) -> bool:
    """Whether over a quarter of the tensors differ. A total norm could hide a missing weight update."""
    distances = torch.stack([(a.float() - b.float()).norm() for a, b in zip(actual, expected, strict=True)])
    norms = torch.stack([tensor.float().norm() for tensor in expected])
    # A few tensors, such as a bias before a norm, have a gradient of pure rounding noise.
    return int((distances > tolerance * norms).sum()) > int((norms > 0).sum()) // 4


class SyncGuard(TorchDispatchMode):
    """Raises RuntimeError for an operation that reads the elements of a tensor on `device_type` back to the host.

    That would invalidate a capture. `torch.cuda.set_sync_debug_mode` does the same, but for every thread.
    """

    supports_higher_order_operators = True

    def __init__(self, device_type: str) -> None:
        super().__init__()
        self._device_type = device_type

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Compiled stages keep running their compiled code."""
        return True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._synchronizes(func, args, kwargs := kwargs or {}):
            raise RuntimeError(f"{func} synchronizes the host with the GPU")
        return func(*args, **kwargs)

    def _synchronizes(self, func: Any, args: Any, kwargs: dict[str, Any]) -> bool:
        if func is _ATEN.copy_.default:
            return self._is_transfer(args[0].device, args[1].device)
        if func is _ATEN._to_copy.default:
            return self._is_transfer(args[0].device, kwargs.get("device") or args[0].device)
        if not any(isinstance(value, Tensor) and value.device.type == self._device_type for value in args):
            return False
        if func is _ATEN.index.Tensor:
            # Integer indices determine the output's shape, and a mask does not.
            return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
        return not _SYNCHRONIZING_TAGS.isdisjoint(getattr(func, "tags", ())) and kwargs.get("output_size") is None

    def _is_transfer(self, first: torch.device, second: torch.device) -> bool:
        return (first.type == self._device_type) != (second.type == self._device_type)
