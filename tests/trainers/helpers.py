"""The plain float32 loop that the trainers' records are held to. It uses nothing of gradvitals."""

import numpy as np
import torch
from torch import nn

LIMIT, RATE = 0.1, 0.1


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))


def examples(count=24):
    generator = torch.Generator().manual_seed(1)
    return torch.randn(count, 4, generator=generator), torch.randn(count, 2, generator=generator)


def plain_loop(model, losses, limit=LIMIT):
    """Series by key, for SGD on `loss(model)` of each of `losses` in turn."""
    optimizer, rows = torch.optim.SGD(model.parameters(), RATE), []
    for loss_of in losses:
        optimizer.zero_grad()
        (loss := loss_of(model)).backward()
        row = {f"grad/{name}/norm": float(p.grad.norm()) for name, p in model.named_parameters()}
        row["grad/norm"] = float(nn.utils.clip_grad_norm_(model.parameters(), limit))
        row["grad_applied/norm"] = min(row["grad/norm"], limit)
        row["update/norm"] = RATE * row["grad_applied/norm"]
        rows.append(row | {"loss": loss.item()})
        optimizer.step()
    return {key: np.array([row[key] for row in rows]) for key in rows[0]}


def regression(epochs=1, batch=8, limit=LIMIT):
    batches = list(zip(*(part.split(batch) for part in examples()), strict=True)) * epochs
    losses = [lambda m, x=x, y=y: nn.functional.mse_loss(m(x), y) for x, y in batches]
    return plain_loop(network(), losses, limit)


def assert_matches(run, expected, rtol=2e-5, prefix="", steps=None):
    for key, values in expected.items():
        key = key.replace("grad/", f"grad/{prefix}") if key.count("/") == 2 else key
        series = run.series(key)
        kept = np.ones(len(series.steps), bool) if steps is None else np.isin(series.steps, steps)
        assert series.steps[kept].tolist() == (steps or list(range(len(values)))), key
        np.testing.assert_allclose(series.values[kept], values, rtol=rtol, err_msg=key)


def has_hooks(model):
    modules = any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())
    return modules or any(p._post_accumulate_grad_hooks for p in model.parameters())
