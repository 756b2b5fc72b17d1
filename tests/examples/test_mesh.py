import os
import re
import subprocess
import sys
from functools import cache

import pytest
import torch

from shardlab.model import GPT, Config, default_text, token_loss
from tests.support import ROOT

STEPS, LENGTH = 4, 6


def run(ranks, flags):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command += [f"--nproc-per-node={ranks}", ROOT / "examples/mesh.py", *flags.split()]
    command += [f"--steps={STEPS}", f"--length={LENGTH}"]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    return subprocess.run(command, capture_output=True, text=True, env=environment, timeout=600)


@cache
def one_process():
    """The script's job as a plain loop, with nothing from `shardlab.parallel`."""
    model = GPT(Config(vocab=256, positions=64, layers=4, width=64, heads=4))
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    text, losses = torch.tensor(list(default_text().encode())), []
    for step in range(1, STEPS + 1):
        generator = torch.Generator().manual_seed(step)
        rows = text[torch.randint(len(text) - 64, (16, 1), generator=generator) + torch.arange(65)]
        loss = token_loss(model(rows[:, :-1]), rows[:, 1:]) / (16 * 64)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    written, generator = list(b"The "), torch.Generator().manual_seed(0)
    for _ in range(LENGTH):
        odds = (model(torch.tensor([written]))[0, -1] / 0.7).softmax(0)
        written.append(int(odds.multinomial(1, generator=generator)))
    return [losses[0], losses[-1]], bytes(written).decode(errors="replace")


@pytest.mark.extended
@pytest.mark.parametrize(
    "ranks, flags",
    [
        (4, "--pp 2 --tp 2"),
        pytest.param(1, "", marks=pytest.mark.slow),
        pytest.param(4, "--pp 2 --dp 2 --zero 3", marks=pytest.mark.slow),
        pytest.param(8, "--pp 2 --dp 2 --tp 2 --zero 1", marks=pytest.mark.slow),
    ],
)
def test_any_mesh_has_the_losses_and_the_sample_of_one_process(ranks, flags):
    done, (losses, sample) = run(ranks, flags), one_process()
    assert done.returncode == 0, done.stderr
    printed = [float(loss) for loss in re.findall(r"loss (\S+)", done.stdout)]
    assert printed == pytest.approx(losses, abs=2e-4)
    assert f"sample: {sample!r}" in done.stdout


@pytest.mark.slow
def test_a_mesh_of_another_size_is_refused():
    done = run(1, "--pp 2")
    assert done.returncode and "start that many ranks, not 1" in done.stderr
