"""Time skdd on JPEG files beside the scripts that a user of timm would write.

Usage: python benchmarks/jpeg_files.py [--directory PHOTOS] [--rounds N] [--only predict|epoch]

`predict` times whole commands, on 300 generated photos of 3 megapixels and on any `--directory` of class directories.
`epoch` times fits of three epochs of all stages from those files, beside a DataLoader with 0, 1 and 2 workers.
It downloads timm/resnet18.a1_in1k once.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import timm
import torch
from measuring import describe_hardware, measure_seconds
from PIL import Image
from sklearn.datasets import load_sample_images
from torchvision.datasets import ImageFolder

from skdd import TransferClassifier
from skdd._utils.compat import has_cpu_bf16
from skdd.datasets import find_images

MODEL_NAME, BATCH_SIZE, EPOCHS = "resnet18.a1_in1k", 16, 3
PREDICT_SCRIPT = f"""
import sys, pathlib, timm, torch
from PIL import Image
model = timm.create_model("{MODEL_NAME}", num_classes=2, checkpoint_path=sys.argv[1]).eval()
model = model.to(memory_format=torch.channels_last)
transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
paths = sorted(pathlib.Path(sys.argv[2]).rglob("*.jp*g"))
with open(sys.argv[3], "w") as file, torch.inference_mode(), torch.autocast("cpu", enabled={has_cpu_bf16()}):
    for start in range(0, len(paths), {BATCH_SIZE}):
        batch = paths[start : start + {BATCH_SIZE}]
        x = torch.stack([transform(Image.open(path).convert("RGB")) for path in batch])
        for path, row in zip(batch, model(x.contiguous(memory_format=torch.channels_last)).float().softmax(1).tolist()):
            print(path, *row, sep=",", file=file)
"""


def write_large_photos(directory, count):
    """Write random crops of scikit-learn's two photos, enlarged to 2000x1500, with noise like a sensor's."""
    rng, sources = np.random.default_rng(0), load_sample_images().images
    noise = rng.normal(0, 4, (1500, 2000, 1)).astype(np.int16)
    for index in range(count):
        left, top = rng.integers(120, size=2)
        photo = Image.fromarray(sources[index % 2]).resize((2000, 1500), box=(left, top, left + 400, top + 300))
        (path := directory / f"class{index % 2}" / f"{index}.jpg").parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((np.asarray(photo) + noise).clip(0, 255).astype(np.uint8)).save(path, quality=90)


def make_estimator(**params):
    options = {"batch_size": BATCH_SIZE, "device": "cpu", "verbose": False}
    return TransferClassifier(f"timm/{MODEL_NAME}", "pretrained", **options, **params)


def list_predict_methods(directory, output_directory):
    """Return the two commands as functions, by name. They use the same weights."""
    paths = find_images(directory)
    paths = paths[:: len(paths) // 16]
    model = make_estimator(head="probe", epochs=0).fit(paths, [path.parent.name for path in paths])
    model.save(model_path := output_directory / "model.safetensors")
    torch.save(model.module_.state_dict(), weights_path := output_directory / "weights.pt")
    commands = {
        "skdd": ["-m", "skdd", "predict", model_path, directory, "--out", output_directory / "skdd.csv"],
        "script": ["-c", PREDICT_SCRIPT, weights_path, directory, output_directory / "script.csv"],
    }
    return {
        name: lambda command=command: subprocess.run([sys.executable, *command], check=True, capture_output=True)
        for name, command in commands.items()
    }


def train_with_loader(paths, weights_path, worker_count):
    """Train as skdd does by default: without augmentation, and with the training error after the last epoch."""
    model = timm.create_model(MODEL_NAME, num_classes=2, checkpoint_path=weights_path)
    model = model.to(memory_format=torch.channels_last)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    dataset = ImageFolder(paths[0].parents[1], transform)
    dataset.samples = [(path, dataset.class_to_idx[path.parent.name]) for path in paths]
    options = {"num_workers": worker_count, "persistent_workers": worker_count > 0}
    # Forking starts a worker at once, where Python's default would import torch again.
    options |= {"multiprocessing_context": "fork"} if worker_count else {}
    loader = torch.utils.data.DataLoader(dataset, BATCH_SIZE, shuffle=True, **options)
    optimizer = torch.optim.Adam(model.parameters(), 1e-4, fused=True)

    def compute_logits(x):
        with torch.autocast("cpu", enabled=has_cpu_bf16()):
            return model(x.contiguous(memory_format=torch.channels_last)).float()

    for _ in range(EPOCHS):
        for x, y in loader:
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(compute_logits(x), y).backward()
            optimizer.step()
    model.eval()
    with torch.no_grad():
        return sum((compute_logits(x).argmax(1) != y).sum().item() for x, y in loader)


def list_epoch_methods(directory, output_directory):
    """Return fits on 64 of the photos as functions, by name."""
    paths = find_images(directory)
    paths = paths[:: len(paths) // 64][:64]
    weights_path = str(output_directory / "initial.pt")
    torch.save(make_estimator(epochs=0).fit(paths[:2], [0, 1]).module_.state_dict(), weights_path)
    estimator = make_estimator(epochs=EPOCHS, eval_every=EPOCHS, lr=1e-4)
    return {"skdd": lambda: estimator.fit(paths, [path.parent.name for path in paths])} | {
        f"script, {count} workers": lambda count=count: train_with_loader(paths, weights_path, count)
        for count in range(3)
    }


def main():
    work = {"predict": list_predict_methods, "epoch": list_epoch_methods}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--directory", type=Path)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=work)
    arguments, rows = parser.parse_args(), []
    print(describe_hardware(), flush=True)
    with tempfile.TemporaryDirectory() as temporary_name:
        write_large_photos(large_directory := Path(temporary_name, "3 megapixels"), 300)
        for name in [arguments.only] if arguments.only else work:
            for directory in filter(None, [large_directory, arguments.directory]):
                methods = work[name](directory, Path(temporary_name))
                for round_index in range(arguments.rounds):
                    for method, function in methods.items():
                        rows.append((f"{name}, {directory.name}", round_index, method, measure_seconds(function)))
                        print(*rows[-1], flush=True)
    table = pd.DataFrame(rows, columns=["work", "round", "method", "seconds"])
    table["times skdd's"] = table["seconds"] / table.groupby(["work", "round"])["seconds"].transform("first")
    print(table.groupby(["work", "method"], sort=False).median().drop(columns="round").round(2).to_string())


if __name__ == "__main__":
    main()
