"""Time a sweep with each common training option beside the plain sweep, and sweeps over masks beside a script.

Usage: python benchmarks/variations.py [--rounds N] [--only TEXT...]

An option's own cost is what it adds to a plain loop's steps and epochs, timed alone. `excess` is the sweep's time with
the option, minus that cost, over the plain sweep's. The order of the options is shuffled in each round.
"""

import argparse
import math
import random
from functools import partial

import joblib
import pandas as pd
import peers
import torch
from measuring import describe_hardware, make_images, measure_seconds
from skorch.callbacks import Callback, GradientNormClipping, LRScheduler
from speed import Workload

from skdd import DoubleDescentCurve
from skdd._utils.compat import has_cpu_bf16

WORKLOAD = Workload("resnet18", 256, 32, 16, 1024, 16, (2, 3, 4, 5), epochs=30)
EVAL_EVERY, FRACTIONS, MASK_LEVEL, MASK_EPOCHS = 10, (0.001, 0.01, 0.1, 0.5), 3, 10


def compute_weight_norm(module):
    return module.linear.weight.norm().item()


class NormRecorder(Callback):
    def on_epoch_end(self, net, **kwargs):
        net.history.record("weight_norm", compute_weight_norm(net.module_))


OPTIONS = {
    "plain": {},
    "schedule": {"callbacks": [LRScheduler("CosineAnnealingLR", T_max=WORKLOAD.epochs)]},
    "gradient clipping": {"callbacks": [GradientNormClipping(1.0)]},
    "read-only callback": {"callbacks": [NormRecorder()]},
    "RMSprop": {"optimizer": torch.optim.RMSprop},
    "label smoothing": {"criterion__label_smoothing": 0.1},
    "module_metrics": {"module_metrics": {"norm": compute_weight_norm}},
}


def make_modules(levels):
    estimator = WORKLOAD.make_estimator("cpu", epochs=0)
    return [estimator.set_params(freeze_level=level).fit(*make_images(10, 0, 10, 16)[:2]).module_ for level in levels]


def measure_intrinsic_costs():
    """Return the seconds that clipping and RMSprop add to all steps of a plain loop. The other options add about 0."""
    step_count, costs = WORKLOAD.epochs * math.ceil(WORKLOAD.train_count / WORKLOAD.batch_size), []
    for module in make_modules(WORKLOAD.levels):
        weights = [weight for weight in module.parameters() if weight.requires_grad]
        for weight in weights:
            weight.grad = torch.randn_like(weight)
        clip, rmsprop, adam = (
            step_count * measure_seconds(function, 50)
            for function in (
                partial(torch.nn.utils.clip_grad_norm_, weights, 1.0),
                torch.optim.RMSprop(weights).step,
                torch.optim.Adam(weights, fused=True).step,
            )
        )
        costs.append({"gradient clipping": clip, "RMSprop": rmsprop - adam})
    return pd.DataFrame(costs).sum()


def run_sweep(grid=None, **params):
    estimator = WORKLOAD.make_estimator("cpu", **{"epochs": WORKLOAD.epochs, "eval_every": EVAL_EVERY} | params)
    X, y, X_val, y_val = WORKLOAD.make_data()
    curve = DoubleDescentCurve(estimator, grid or {"freeze_level": WORKLOAD.levels}, verbose=False)
    curve.fit(X, y, X_val=X_val, y_val=y_val)


def run_masked_script():
    """Train each fraction with masked gradients. The script recomputes the frozen stages, and evaluates every epoch."""
    for fraction, module in zip(FRACTIONS, make_modules([MASK_LEVEL] * len(FRACTIONS)), strict=True):
        for weight in (weight for weight in module.parameters() if weight.requires_grad):
            weight.register_hook(partial(torch.mul, torch.rand_like(weight) < fraction))
        peers.train_baseline(
            module, WORKLOAD.make_data(), WORKLOAD.batch_size, MASK_EPOCHS, "cpu", True, has_cpu_bf16()
        )


def run_on_dask(client):
    with joblib.parallel_config(backend="dask", client=client):
        run_sweep()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", nargs="+", default=[""])
    arguments = parser.parse_args()
    print(describe_hardware(), flush=True)
    mask_params = {"freeze_level": MASK_LEVEL, "epochs": MASK_EPOCHS, "eval_every": 1}
    methods = {name: partial(run_sweep, **params) for name, params in OPTIONS.items()} | {
        "fractions": partial(run_sweep, {"trainable_fraction": FRACTIONS}, **mask_params),
        "fractions, script": run_masked_script,
        "Dask worker": None,
    }
    names = [name for name in methods if name == "plain" or any(text in name for text in arguments.only)]
    if "Dask worker" in names:
        from distributed import Client

        # One worker, which gets as many threads for torch as this process has.
        client = Client(
            set_as_default=False, n_workers=1, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
        )
        client.submit(torch.set_num_threads, torch.get_num_threads()).result()
        methods["Dask worker"] = partial(run_on_dask, client)
        run_on_dask(client)
    run_sweep(epochs=2)
    rows = []
    for round_index in range(arguments.rounds):
        order = random.Random(round_index).sample(names, len(names))
        rows.append({name: measure_seconds(methods[name]) for name in order})
        print({name: round(seconds, 2) for name, seconds in rows[-1].items()}, flush=True)
    table = pd.DataFrame(rows)[names]
    if "fractions" in names:
        ratios = table.pop("fractions, script") / table.pop("fractions")
        print(f"The sweep over fractions is {ratios.median():.2f} times as fast as the script.")
    intrinsic_costs = measure_intrinsic_costs().reindex(table.columns, fill_value=0.0)
    columns = {
        "seconds": table.median(),
        "own cost": intrinsic_costs,
        "ratio": table.div(table["plain"], axis=0).median(),
        "excess": (table - intrinsic_costs).div(table["plain"], axis=0).median(),
    }
    print(pd.DataFrame(columns).round(2).to_string())


if __name__ == "__main__":
    main()
