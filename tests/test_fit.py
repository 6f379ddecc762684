"""The tools that fit the cost model's prices."""

import json
import re
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import pytest

from bench import fit, training, unseen
from torch_mma.schedule import cost
from torch_mma.schedule.gpu import Gpu
from torch_mma.schedule.product import candidates

H100 = Gpu.named("sm_90")


def record_of(product, extra_seconds=0):
    """As if each schedule took its estimate, and so much more."""
    seconds = {str(options): time + extra_seconds for time, options in candidates(product.call(), H100)[:12]}
    return training.record_of(product, H100, seconds)


def test_training_leaves_the_random_table_unseen():
    assert not set(training.problems(1000, 1)) & set(unseen.problems())


def test_the_fit_prices_a_schedule_as_the_scheduler_does():
    for product in training.problems(48, 1):
        for sample in fit.samples_of(0, json.loads(json.dumps(record_of(product)))):
            assert sample.estimate() == pytest.approx(sample.seconds), asdict(product)


def test_the_fit_finds_a_slower_launch(tmp_path):
    file = tmp_path / "timings.jsonl"
    file.write_text("".join(json.dumps(record_of(x, 2e-6)) + "\n" for x in training.problems(16, 1)))
    command = [sys.executable, "-m", "bench.fit", file, "--rounds", "3"]
    printed = subprocess.check_output(command, cwd=Path(__file__).parents[1], text=True)
    assert float(re.search(r"cost.py: LAUNCH_SECONDS = (\S+)", printed)[1]) > 1.2 * cost.LAUNCH_SECONDS
