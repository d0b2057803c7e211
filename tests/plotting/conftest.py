from collections import OrderedDict

import pytest
import torch
from torch import nn

import gradvitals as gv
from benchmarks.synthetic import write_run


def train(folder, activation, depth):
    """Three epochs of ten batches of 16, with two groups of parameters."""
    torch.manual_seed(0)
    layers = OrderedDict()
    for i in range(depth):
        layers |= {f"fc{i}": nn.Linear(16, 16), f"act{i}": activation()}
    model = nn.Sequential(layers | {"head": nn.Linear(16, 2)})
    weights = list(model.parameters())
    groups = [{"params": weights[:2], "lr": 0.1}, {"params": weights[2:]}]
    optimizer, x = torch.optim.SGD(groups, lr=0.2), torch.randn(160, 16)
    y = (x[:, 0] > 0).long()
    with gv.watch(model, optimizer, folder, every=5, diagnose=False) as monitor:
        for _ in range(3):
            for inputs, labels in zip(x.split(16), y.split(16), strict=True):
                with monitor.timer("step"):
                    optimizer.zero_grad()
                    loss = nn.functional.cross_entropy(model(inputs), labels)
                    loss.backward()
                    optimizer.step()
                monitor.log({"loss": loss})
            with torch.no_grad():
                monitor.log({"val/accuracy": (model(x).argmax(1) == y).float().mean()})
            monitor.end_epoch()
    return gv.load(folder)


@pytest.fixture(scope="session")
def healthy(tmp_path_factory):
    return train(tmp_path_factory.mktemp("runs") / "healthy", nn.Tanh, 2)


@pytest.fixture(scope="session")
def sick(tmp_path_factory):
    return train(tmp_path_factory.mktemp("runs") / "sick", nn.Sigmoid, 12)


@pytest.fixture(scope="session")
def long(tmp_path_factory):
    """More samples than any figure has columns, with one spike and one NaN."""
    return gv.load(write_run(tmp_path_factory.mktemp("runs") / "long", 2000, 8, every=1))


@pytest.fixture(scope="session")
def sick_page(sick):
    return gv.report(sick, sick.folder.parent / "sick.html", progress=False)
