"""Run the README's examples, a LoRA sweep and `skdd fit` on the default device, as a step of device_check.py.

So that nothing is downloaded, the photos are generated, and a file of random weights replaces "pretrained".
"""

import re
import subprocess
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import numpy as np
import timm
import torch
from measuring import describe_hardware, make_images, measure_seconds
from PIL import Image

from skdd import DoubleDescentCurve, TransferClassifier

README = Path(__file__).resolve().parents[1] / "README.md"


def write_inputs():
    """Write photos of two classes that differ in brightness, and the weights of a ResNet-18."""
    for index, image in enumerate(make_images(40, size_pixels=96)[0]):
        (path := Path("photos", f"class{index % 2}", f"{index}.jpg")).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image // (1 + index % 2)).save(path)
    torch.save(timm.create_model("resnet18").state_dict(), "weights.pt")


def run_readme_examples():
    for code in re.findall(r"```python\n(.*?)```", README.read_text(), re.DOTALL):
        exec(code.replace('"pretrained"', '"weights.pt"'), {})


def run_lora_sweep():
    X, y, X_val, y_val = make_images(64, 32, 4)
    # Each class has its own brightness, so that there is something to learn.
    X, X_val = (
        images // (1 + labels[:, None, None, None]).astype(np.uint8) for images, labels in [(X, y), (X_val, y_val)]
    )
    source = TransferClassifier("vit", width=64, epochs=0).fit(X, y)
    estimator = TransferClassifier("vit", source, freeze_level=2, epochs=5, lr=1e-3)
    results = DoubleDescentCurve(estimator, {"lora_rank": [1, 2, 4]}).fit(X, y, X_val=X_val, y_val=y_val).results_
    losses = results.pivot(index="epoch", columns="lora_rank", values="train_loss")
    assert np.all(losses.iloc[-1] < losses.iloc[0]), losses


def run_fit_command():
    options = ["--weights", "weights.pt", "--size", "96", "--cv", "2", "--out", "command.safetensors"]
    subprocess.run([sys.executable, "-m", "skdd", "fit", "photos", *options], check=True)


if __name__ == "__main__":
    print(describe_hardware("cuda" if torch.cuda.is_available() else "cpu"), flush=True)
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        write_inputs()
        for function in (run_readme_examples, run_lora_sweep, run_fit_command):
            print(f"{function.__name__}: {measure_seconds(function):.0f} s", flush=True)
