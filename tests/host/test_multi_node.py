"""Two nodes, as two processes on loopback that have separate working directories."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from child_processes import (
    LOOPBACK_INTERFACE,
    TIMEOUT_SECONDS,
    find_free_port,
    run_two_ranks,
    use_small_parts,
)
from torch.testing import assert_close

from tfusion_plugin import Sightings, cli

# No batch norm and no augmentation, so that each image's gradient is the same in any process.
TRAINING_KEYS = "data.transforms [] train.optim sgd train.lr 0.01 train.batch_size 32"
TRAIN_SCRIPT = Path(__file__).parents[2] / "tools" / "train.py"


@pytest.fixture
def nodes(tmp_path):
    """Each node's working directory."""
    directories = [tmp_path / f"node{rank}" for rank in range(2)]
    for directory in directories:
        directory.mkdir()
    return directories


def run_torchrun(command, nodes):
    """Run `command` under one `torchrun --nnodes 2` on each node, and return the two results."""
    port, environment = find_free_port(), os.environ | {"GLOO_SOCKET_IFNAME": LOOPBACK_INTERFACE}

    def run_launcher(rank):
        flags = f"--nnodes 2 --node-rank {rank} --master-addr 127.0.0.1 --master-port {port}"
        launcher = sys.executable, "-m", "torch.distributed.run", *flags.split()
        arguments = [*launcher, "--local-addr", "127.0.0.1", *map(str, command)]
        return subprocess.run(
            arguments,
            capture_output=True,
            text=True,
            timeout=TIMEOUT_SECONDS,
            cwd=nodes[rank],
            env=environment,
        )

    with ThreadPoolExecutor(2) as executor:
        results = [*executor.map(run_launcher, range(2))]
    for result in results:
        assert result.returncode == 0, result.stderr
    return results


def test_torchrun_on_two_nodes_resumes_and_trains_as_one_process(nodes, options, train):
    single = train(f"{TRAINING_KEYS} train.max_epoch 2 test.eval_freq 1")
    keys = f"{TRAINING_KEYS} train.max_epoch 2 model.resume {single.path(1)} data.save_dir log"
    first, second = run_torchrun([TRAIN_SCRIPT, *options(keys)], nodes)
    actual = torch.load(nodes[0] / "log" / "model" / "model.pth.tar-2")["state_dict"]
    expected = single.weights(2)
    error, change = (
        torch.cat([(weights[name] - expected[name]).flatten() for name in expected]).norm()
        for weights in (actual, single.weights(1))
    )
    assert error < 1e-3 * change
    assert (nodes[0] / "log" / "results.json").exists() and "=> Final test" in first.stdout
    assert not any(nodes[1].iterdir()) and "Final test" not in second.stdout


def test_resume_names_the_node_that_lacks_the_checkpoint(nodes, options, train):
    train(f"model.name tiny data.save_dir {nodes[0] / 'log'}")
    pairs = options("model.name tiny train.max_epoch 2 model.resume auto data.save_dir log")
    for result in run_two_ranks(["train", *pairs], None, nodes, expected_exit_code=2):
        assert "the processes of rank 1 cannot find it" in result.stderr


def test_two_nodes_extract_a_manifest_and_leave_no_parts(nodes, options, root, tmp_path):
    paths = sorted(root.glob("simulated/train/*"))[:40]
    manifest, pairs = tmp_path / "site.csv", options("model.name tiny")
    pd.DataFrame({"path": paths, "camera": [0, 1] * 20, "time": range(40)}).to_csv(manifest)
    run_two_ranks(["extract", manifest, "--out", "two.npz", *pairs], use_small_parts, nodes)
    cli.main(["extract", str(manifest), "--out", str(tmp_path / "one.npz"), *pairs])
    expected, actual = Sightings.load(tmp_path / "one.npz"), Sightings.load(nodes[0] / "two.npz")
    np.testing.assert_array_equal(actual.path, expected.path)
    assert_close(actual.features, expected.features)
    assert [[path.name for path in node.iterdir()] for node in nodes] == [["two.npz"], []]
