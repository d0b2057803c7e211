"""What each clipper does when some batches are corrupted: python -m benchmarks.corrupted"""

import functools
import statistics

import torch
from sklearn.datasets import load_digits
from torch import nn

from gradvitals.adapters import torch as gvt

STEPS, SEEDS = 1500, 5
CLIPPERS = {
    "none": lambda params: lambda: None,
    "fixed limit of 1": lambda params: functools.partial(gvt.clip_grad_norm_, params, 1.0),
    "fixed limit of 100": lambda params: functools.partial(gvt.clip_grad_norm_, params, 100.0),
    "AGC, factor 0.1": lambda params: gvt.AGC(params, 0.1),
    "AutoClip": gvt.AutoClip,
    "ZClip": gvt.ZClip,
    "SkipOutliers": gvt.SkipOutliers,
}
FAULTS = {"clean": 1.0, "inputs × 100": 100.0, "NaN inputs": float("nan")}


def train(make_clipper, fault, seed):
    """Test accuracy, and the share of the steps on which the gradient was changed."""
    x, y = map(torch.tensor, load_digits(return_X_y=True))
    x = x.float() / 16
    torch.manual_seed(seed)
    test, rest = torch.randperm(len(x)).split([400, len(x) - 400])
    model = nn.Sequential(
        nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10)
    )
    params = list(model.parameters())
    optimizer, clip, changed = torch.optim.SGD(params, 0.05, momentum=0.9), make_clipper(params), 0
    for step in range(STEPS):
        rows = rest[torch.randint(len(rest), (32,))]
        inputs, labels = x[rows], y[rows]
        if step >= 100 and step % 50 == 0 and fault != 1:
            inputs, labels = inputs * fault, labels.roll(1)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        before = [p.grad.nan_to_num() for p in params]
        clip()
        changed += any(
            p.grad is None or not torch.equal(p.grad.nan_to_num(), old)
            for p, old in zip(params, before, strict=True)
        )
        optimizer.step()
    return (model(x[test]).argmax(1) == y[test]).float().mean().item(), changed / STEPS


def main():
    torch.set_num_threads(1)
    print(f"| clipper | {' | '.join(FAULTS)} |\n|---|{'---|' * len(FAULTS)}")
    for name, make in CLIPPERS.items():
        cells = []
        for fault in FAULTS.values():
            results = [train(make, fault, seed) for seed in range(SEEDS)]
            accuracy, share = map(statistics.median, zip(*results, strict=True))
            cells.append(f"{accuracy:.1%} ({share:.0%})")
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
