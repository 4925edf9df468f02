"""Compare skdd's features of some photos with those of each publisher's own pipeline, and time a head-only fit.

    python benchmarks/publishers.py DIRECTORY [BACKBONE ...]

The photos' labels are the names of their directories. Times are CPU time, and both include loading the model and the
photos. The fit has the default 100 epochs.
"""

import sys
import time
from collections import deque
from pathlib import Path

import timm
import torch
import transformers
from measuring import describe_hardware
from PIL import Image
from torch import nn

from skdd import TransferClassifier
from skdd.backbones import freeze_levels

BACKBONES = (
    "timm/resnet50.a1_in1k",
    "transformers/microsoft/resnet-50",
    "transformers/google/vit-base-patch16-224",
    "transformers/facebook/dinov2-small",
)
BATCH_SIZE = 8


def build_reference_pipeline(backbone):
    """Return a function from a list of photos to the head's input, as the publisher's model card computes it."""
    library, _, name = backbone.partition("/")
    if library == "timm":
        model = timm.create_model(name, pretrained=True, num_classes=0).eval()
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        return lambda photos: model(torch.stack([transform(photo) for photo in photos]))
    processor = transformers.AutoImageProcessor.from_pretrained(name)
    model = transformers.AutoModel.from_pretrained(name).eval()

    def extract_features(photos):
        output = model(**processor(images=photos, return_tensors="pt"))
        return output.last_hidden_state[:, 0] if output.last_hidden_state.ndim == 3 else output.pooler_output.flatten(1)

    return extract_features


def read_photo(path):
    with Image.open(path) as photo:
        return photo.convert("RGB")


@torch.no_grad()
def extract_reference_features(backbone, paths):
    extract_features = build_reference_pipeline(backbone)
    batches = (paths[start : start + BATCH_SIZE] for start in range(0, len(paths), BATCH_SIZE))
    return torch.cat([extract_features([read_photo(path) for path in batch]) for batch in batches])


def fit_head(backbone, paths, level):
    """Fit at `level`. Return the head's input for each photo, and the image count of the first convolution."""
    labels = [path.parent.name for path in paths]
    batch_sizes, features = [], deque(maxlen=len(paths))
    class_count = len(set(labels))

    def record_inputs(module, inputs):
        if isinstance(module, nn.Conv2d) and module.in_channels == 3:
            batch_sizes.append(len(inputs[0]))
        elif isinstance(module, nn.Linear) and module.out_features == class_count and not module.training:
            # A fit ends by scoring every photo, in order.
            features.append(inputs[0])

    with nn.modules.module.register_module_forward_pre_hook(record_inputs):
        TransferClassifier(backbone, "pretrained", level, device="cpu", verbose=False).fit(paths, labels)
    return torch.cat(list(features))[-len(paths) :], sum(batch_sizes)


def measure_cpu_seconds(function, *arguments):
    """Return the result of a call, and its CPU time."""
    start_time = time.process_time()
    return function(*arguments), time.process_time() - start_time


def main(directory, *backbones):
    paths = sorted(path for path in Path(directory).rglob("*") if path.suffix.lower() in (".jpg", ".jpeg", ".png"))
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    print(f"{len(paths)} photos; {describe_hardware()}\n")
    print("| backbone | lowest cosine | passes per photo | extraction | head-only fit | ratio |")
    print("|---" * 6 + "|")
    for backbone in backbones or BACKBONES:
        # Warm up, so that neither time includes the download or the imports.
        build_reference_pipeline(backbone)
        level = freeze_levels(backbone)[-1]
        expected, extraction_seconds = measure_cpu_seconds(extract_reference_features, backbone, paths)
        (features, image_count), fit_seconds = measure_cpu_seconds(fit_head, backbone, paths, level)
        cosine = nn.functional.cosine_similarity(features, expected).min()
        print(
            f"| `{backbone}` | {cosine:.5f} | {image_count / len(paths):.2f} | {extraction_seconds:.0f} s "
            f"| {fit_seconds:.0f} s | {fit_seconds / extraction_seconds:.2f} |",
            flush=True,
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
