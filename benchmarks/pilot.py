"""Run a scale of the paper's experiments on a seed that is never reported, and print only its training errors.

Usage: python benchmarks/pilot.py DIRECTORY SCALE EXPERIMENT... [--backbone vit] [--data FILE]
                                  [--set epochs=300 lr=1e-3]

A scale is right when each source fits its own data, and each target trains for five times its threshold. Nothing about
the test error is printed, so that it cannot bias the choice. With more epochs, the runs in DIRECTORY resume.
"""

import argparse
import ast
import time
from dataclasses import replace
from pathlib import Path

from skdd.datasets import Task
from skdd.paper import run_experiment, scale_for

PILOT_SEED = 100

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("scale")
    parser.add_argument("experiments", nargs="+")
    parser.add_argument("--backbone", default="resnet18")
    parser.add_argument("--data", type=Task.load, help="an .npz, as for `skdd paper`")
    parser.add_argument("--set", nargs="*", default=[], metavar="FIELD=VALUE")
    arguments = parser.parse_args()
    overrides = {
        name: ast.literal_eval(value) for name, value in (assignment.split("=") for assignment in arguments.set)
    }
    options = {
        "task": arguments.data,
        "backbone": arguments.backbone,
        "out": arguments.output_directory,
        "verbose": False,
    }
    for name in arguments.experiments:
        scale = replace(scale_for(arguments.scale, name, arguments.backbone), **{"repeats": 1} | overrides)
        start_time = time.process_time()
        result = run_experiment(name, scale, random_state=PILOT_SEED, **options)
        print(f"{name}, {time.process_time() - start_time:.0f} CPU seconds", *result.protocol, sep="\n- ", flush=True)
