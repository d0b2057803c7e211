"""`gradvitals check` on unedited scripts, and experiments in a process group."""

import contextlib
import shutil
import signal
import sqlite3

import pytest

import gradvitals as gv
from tests.script.helpers import SCRIPTS

CHECK = "gradvitals", "check"


def test_no_experiment_communicates(tmp_path, launch):
    compared = launch("python", SCRIPTS / "communicating.py")
    assert compared.status == 0, compared.err
    assert "examples_mixed" in [f.kind for f in gv.diagnose(tmp_path / "run").problems]


def earlier_run(work):
    """Fill a folder, and give a function that reads what is now in the places of those files."""
    texts = "log history kept cut config child target old/a old/b out/deep/a out/b"
    others = "model.pt model.safetensors traced.pt array.npy packed.bz2"
    for name in [*(f"{text}.txt" for text in texts.split()), *others.split()]:
        (work / name).parent.mkdir(parents=True, exist_ok=True)
        (work / name).write_text(f"the first {name}")
    (work / "link.txt").symlink_to("target.txt")
    (work / "latest").symlink_to("old")
    with contextlib.closing(sqlite3.connect(work / "runs.db")) as database:
        database.executescript("create table runs (n); insert into runs values (1)")
    files = [path for path in work.rglob("*") if path.is_file()]
    return lambda: [(f.read_bytes(), f.stat().st_mtime_ns, f.stat().st_mode) for f in files]


def test_the_script_sees_its_changes_to_files_and_the_user_does_not(tmp_path, launch):
    earlier_run(tmp_path / "work")
    plain = launch("python", SCRIPTS / "files.py")
    shutil.rmtree(tmp_path / "work")
    before = (read := earlier_run(tmp_path / "work"))()
    checked = launch(*CHECK, SCRIPTS / "files.py", "slip")
    assert plain.status == checked.status == -signal.SIGKILL, plain.err + checked.err
    assert checked.out == plain.out + "PermissionError\n" * 4
    assert read() == before and (tmp_path / "work/latest").readlink().name == "old"


@pytest.mark.parametrize("words", [(), ("optimizer",), ("optimizer", "no-step")])
def test_a_script_that_trains_with_autograd_grad(tmp_path, launch, words):
    (tmp_path / "model.pt").write_text("good")
    checked = launch(*CHECK, SCRIPTS / "by_grad.py", *words)
    assert checked.status == 1 and "loss = (model(x) - y)" in checked.out, checked
    assert ("error: not_updated" in checked.out) == ("trained" in checked.out) == (len(words) == 2)
    assert (tmp_path / "model.pt").read_text() == "good"


def test_an_optimizer_of_another_model_and_a_scalar_in_the_batch(tmp_path, launch):
    (tmp_path / "train.py").write_text(
        """import torch
model, other = torch.nn.Linear(4, 1), torch.nn.Linear(4, 1)
optimizer, x, y = torch.optim.SGD(other.parameters()), torch.randn(8, 4), torch.randn(8)
((model(x)[:, 0] - y).square().sum() / y.abs().sum()).backward()
optimizer.step()
"""
    )
    checked = launch(*CHECK, "train.py")
    assert "error: not_updated" in checked.out and "gradvitals failed" not in checked.out, checked
    assert "Not checked (accumulation_mismatch)" in checked.out


def test_a_jax_loss_that_takes_a_gradient_still_shows_its_graph(tmp_path, launch):
    (tmp_path / "train.py").write_text(
        """import jax, jax.numpy as jnp
x, params = jnp.linspace(0, 1, 16).reshape(8, 2), [jnp.ones((2, 3)), jnp.ones((3, 1))]
net = lambda params, x: jnp.tanh(x @ params[0]) @ params[1]
def loss(params):
    slope = jax.grad(lambda x: net(params, x).sum())(x)
    return ((net(params, x) - x[:, 0]) ** 2).mean() + (slope**2).mean()
jax.jit(jax.grad(loss))(params)
"""
    )
    checked = launch(*CHECK, "train.py")
    assert "error: loss_broadcast" in checked.out and "takes a gradient" in checked.out, checked


def test_a_gan_in_one_container(tmp_path, launch):
    (tmp_path / "train.py").write_text(
        """import torch
nets = torch.nn.ModuleList([torch.nn.Linear(2, 4), torch.nn.Linear(4, 1)])
optimizers = [torch.optim.SGD(net.parameters()) for net in nets]
real, made = torch.randn(8, 4), nets[0](torch.randn(8, 2)).detach()
(nets[1](made).exp().mean() - nets[1](real).mean()).backward()
optimizers[1].step()
"""
    )
    checked = launch(*CHECK, "train.py")
    assert checked.status == 0 and "updated first" in checked.out, checked
