"""The baselines for speed.py: an optimized training script, which uses CUDA graphs on a GPU, and inference runtimes.

The script does skdd's work each epoch: crop and flip, Adam, then the exact error on the training and validation sets.
"""

import io
import sys
import time
import warnings

import numpy as np
import torch
from torch import nn
from torch.nn import functional

LR = 1e-5


def to_input_tensor(X):
    """Convert uint8 images to a normalized tensor with channels first."""
    return (torch.from_numpy(X).permute(0, 3, 1, 2).contiguous() / 255 - 0.47) / 0.26


def crop_and_flip(x):
    """Return a random crop and flip of each image of a batch."""
    image_count, _, size_pixels, _ = x.shape
    pixel_indices = torch.arange(size_pixels, device=x.device)
    rows, columns = (torch.randint(9, (image_count, 1), device=x.device) + pixel_indices for _ in range(2))
    columns = torch.where(torch.rand(image_count, 1, device=x.device) < 0.5, columns.flip(1), columns)
    padded = functional.pad(x, (4, 4, 4, 4), value=-0.47 / 0.26).permute(0, 2, 3, 1)
    image_indices = torch.arange(image_count, device=x.device).view(-1, 1, 1)
    return padded[image_indices, rows[..., None], columns[:, None]].permute(0, 3, 1, 2)


class FrozenEvalWrapper(nn.Module):
    """Keeps the submodules that have no trainable parameter in evaluation mode."""

    def __init__(self, module):
        super().__init__()
        self.inner = module
        parameters_by_module = {submodule: list(submodule.parameters()) for submodule in module.modules()}
        self.frozen = [
            submodule
            for submodule, parameters in parameters_by_module.items()
            if parameters and not any(w.requires_grad for w in parameters)
        ]

    def train(self, mode=True):
        if mode != getattr(self, "mode", None):
            self.mode = mode
            super().train(mode)
            for submodule in self.frozen:
                submodule.eval()
        return self

    def forward(self, x):
        return self.inner(x)


def get_inference_batch_size(X):
    """Return the number of images whose activations fit in a CPU's cache."""
    return max(8, 2**16 // X.shape[1] ** 2)


def train_baseline(module, data, batch_size, epochs, device, augment=True, use_bf16=True, use_compile=False):
    """Train `module`, and return the seconds of each epoch.

    The data stays on the device, with channels last. Adam is fused, and on a GPU each step is a CUDA graph.
    """
    is_cuda = device == "cuda"
    inference_batch_size = 2000 if is_cuda else get_inference_batch_size(data[0])
    torch.backends.cudnn.benchmark = True
    if use_compile:
        torch.compiler.reset()
    X, X_val = (to_input_tensor(part).to(device, memory_format=torch.channels_last) for part in data[::2])
    y, y_val = (torch.from_numpy(part).to(device) for part in data[1::2])
    model = FrozenEvalWrapper(module).to(device, memory_format=torch.channels_last)
    forward = torch.compile(model.forward, dynamic=False) if use_compile else model
    optimizer = torch.optim.Adam([w for w in model.parameters() if w.requires_grad], LR, fused=True, capturable=is_cuda)
    X_augmented, labels, errors = X.clone(), y.clone(), torch.zeros(2, device=device)

    def build_step(size):
        """Return a buffer of `size` sample indices, and a function that trains on those samples."""
        indices = torch.arange(size, device=device)

        def train_step():
            model.train()
            optimizer.zero_grad()
            with torch.autocast(device, torch.bfloat16, use_bf16, cache_enabled=not is_cuda):
                loss = functional.cross_entropy(forward(X_augmented[indices]), labels[indices])
            loss.backward()
            optimizer.step()

        return indices, capture_graph(train_step)

    @torch.no_grad()
    def evaluate():
        model.eval()
        with torch.autocast(device, torch.bfloat16, use_bf16, cache_enabled=not is_cuda):
            for i, (images, targets) in enumerate([(X, y), (X_val, y_val)]):
                logits = torch.cat([forward(batch) for batch in images.split(inference_batch_size)])
                errors[i] = (logits.argmax(1) != targets).float().mean()

    def capture_graph(function):
        """Return a function that replays `function` as a CUDA graph. On a CPU, return `function` itself."""
        if not is_cuda:
            return function
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            function()
            function()
        with torch.cuda.graph(graph, stream=stream):
            function()
        return graph.replay

    steps = {size: build_step(size) for size in {batch_size, len(X) % batch_size} - {0}}
    run_evaluation, seconds = capture_graph(evaluate), []
    for _ in range(epochs):
        start_time = time.perf_counter()
        if augment:
            X_augmented.copy_(crop_and_flip(X))
        for batch in torch.randperm(len(X), device=device).split(batch_size):
            indices, train_step = steps[len(batch)]
            indices.copy_(batch)
            train_step()
        run_evaluation()
        errors.tolist()
        seconds.append(time.perf_counter() - start_time)
    return seconds


def build_predictor(name, module, X):
    """Return a function that predicts `X` with the runtime `name`. It excludes the export and the pixel scaling."""
    batches, exported = to_input_tensor(X).split(get_inference_batch_size(X)), io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, (batches[0],), exported, input_names=["x"], dynamo=False)
    if name == "ONNX Runtime":
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        session = onnxruntime.InferenceSession(exported.getvalue(), options)
        return lambda: np.concatenate([session.run(None, {"x": x.numpy()})[0] for x in batches]).argmax(1)

    # Otherwise importing it sends telemetry.
    sys.modules["openvino_telemetry"] = None
    import openvino

    # OpenVINO selects bf16 automatically if the CPU supports it.
    core = openvino.Core()
    model = core.compile_model(core.read_model(exported.getvalue()), "CPU")
    return lambda: np.concatenate([model(x.numpy())[0] for x in batches]).argmax(1)
