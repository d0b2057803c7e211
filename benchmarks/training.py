"""What watching adds to a training step."""

import contextlib
import itertools
import os
import tempfile

import flax.linen as nn
import jax
import optax

import gradvitals as gv
from benchmarks import workloads
from benchmarks.timing import compare, line, medians
from gradvitals.adapters import optax as gvo

STEADY, PERIOD = 1001, 50
"""A step from which the default cadence samples once in each period."""


@contextlib.contextmanager
def watched(make, device, **options):
    model, optimizer, loss = make(device)
    with (
        tempfile.TemporaryDirectory() as folder,
        gv.watch(model, optimizer, folder, **options) as monitor,
    ):
        yield workloads.stepper(optimizer, loss, monitor), monitor


def repeated(step, times, monitor=None):
    """The writer's thread is waited for, so that its work is counted too."""

    def run():
        for _ in range(times):
            result = step()
        jax.block_until_ready(result)
        if monitor is not None:
            monitor.flush()

    return run


def large(device):
    os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_SILENT="true")
    import wandb

    variants = {
        "unsampled": {"every": 10**9, "start_step": STEADY},
        "sampled": {"every": 1},
        "sampled, without activations": {"every": 1, "activations": False},
    }
    with contextlib.ExitStack() as stack:
        steps = {"plain": workloads.stepper(*workloads.distilgpt2(device)[1:])}
        for label, options in variants.items():
            step, monitor = stack.enter_context(
                watched(workloads.distilgpt2, device, diagnose=False, **options)
            )
            steps[label] = repeated(step, 1, monitor)
        run = stack.enter_context(
            wandb.init(dir=stack.enter_context(tempfile.TemporaryDirectory()))
        )
        model, optimizer, loss = workloads.distilgpt2(device)
        run.watch(model, log="all", log_freq=1)
        step = workloads.stepper(optimizer, loss)
        steps["wandb.watch"] = lambda: (step(), run.log({}))
        found = compare("distilgpt2, 4 × 128 tokens", steps, rounds=15, wait=device != "cpu")
    added = {label: seconds - found["plain"] for label, seconds in found.items()}
    mean = ((PERIOD - 1) * added["unsampled"] + added["sampled"]) / PERIOD
    line("default cadence, one step in 50 sampled", 100 * mean / found["plain"], "%", 3)
    share = added["sampled, without activations"] / added["wandb.watch"]
    line("on every step, over wandb.watch's added time", share, "×", 0.2)


def _overhead(title, plain, step, monitor, device):
    times = 20 * PERIOD
    contenders = {"plain": repeated(plain, times), "watched": repeated(step, times, monitor)}
    found = medians(contenders, seconds=20, wait=device != "cpu")
    print(f"{title}: a step takes {found['plain'] / times * 1e6:.0f} µs")
    line("default cadence", 100 * (found["watched"] / found["plain"] - 1), "%", 15)


def small(device):
    plain = workloads.stepper(*workloads.mlp(device)[1:])
    for title, options in [("", {}), (", activations=False", {"activations": False})]:
        with watched(workloads.mlp, device, start_step=STEADY, **options) as (step, monitor):
            _overhead(f"torch, 7 × 64 MLP{title}", plain, step, monitor, device)
    with tempfile.TemporaryDirectory() as folder, gv.Monitor(folder) as monitor:
        step = _jax_step(gvo.observe(optax.adam(1e-5)), monitor)
        repeated(step, STEADY)()
        _overhead("JAX, 7 × 64 MLP", _jax_step(optax.adam(1e-5)), step, monitor, device)


def _jax_step(tx, monitor=None):
    hidden = [layer for _ in range(6) for layer in (nn.Dense(64), nn.relu)]
    model, key = nn.Sequential([*hidden, nn.Dense(10)]), jax.random.key(0)
    x, y = jax.random.normal(key, (64, 64)), jax.random.randint(key, (64,), 0, 10)
    params = model.init(key, x)
    state, count = tx.init(params), itertools.count()

    @jax.jit
    def update(params, state, x, y):
        def loss(params):
            return optax.softmax_cross_entropy_with_integer_labels(model.apply(params, x), y).mean()

        value, grads = jax.value_and_grad(loss)(params)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, value

    def step():
        nonlocal params, state
        params, state, loss = update(params, state, x, y)
        if monitor is not None:
            monitor.write(gvo.snapshot(state))
            monitor.log({"loss": loss}, next(count))
        return loss

    return step
