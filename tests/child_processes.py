"""Running `tfusion` in child processes that fork from a server which has already imported torch."""

import multiprocessing
import os
import signal
import socket
import sys
import tempfile
from itertools import count
from pathlib import Path
from subprocess import CompletedProcess

from tiny_networks import BUILDERS

from tfusion_plugin import FusionModel, TrainingEngine, cli
from tfusion_plugin.host import evaluator, resuming
from tfusion_plugin.host.engine import adaptation
from tfusion_plugin.host.registration import MODELS

LOOPBACK_INTERFACE = "lo0" if sys.platform == "darwin" else "lo"
TIMEOUT_SECONDS = 240


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def run_command(arguments, setup=None):
    """Run `tfusion` in one child process, after calling `setup` there."""
    return _run_processes(arguments, setup, [({}, Path.cwd())])[0]


def run_two_ranks(arguments, setup=None, node_directories=None, expected_exit_code=0):
    """Run `tfusion` in two processes on loopback, with the environment that torchrun sets.

    With `node_directories`, each process is alone on its node and works in its own directory.
    """
    shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(find_free_port())}
    shared["GLOO_SOCKET_IFNAME"] = LOOPBACK_INTERFACE
    contexts = [
        (shared | {"RANK": str(rank), "LOCAL_RANK": "0" if node_directories else str(rank)}, path)
        for rank, path in enumerate(node_directories or [Path.cwd()] * 2)
    ]
    results = _run_processes(arguments, setup, contexts)
    for result in results:
        assert result.returncode == expected_exit_code, result.stderr
    return results


def _run_processes(arguments, setup, contexts):
    """Start one process for each (environment variables, working directory), and wait for all."""
    arguments, context = [*map(str, arguments)], multiprocessing.get_context("forkserver")
    with tempfile.TemporaryDirectory() as log_directory:
        processes = {}
        for index, (variables, directory) in enumerate(contexts):
            logs = tuple(Path(log_directory, f"{index}.{name}") for name in ("stdout", "stderr"))
            child_arguments = arguments, setup, os.environ | variables, directory, logs
            processes[logs] = context.Process(target=_run_child, args=child_arguments)
            processes[logs].start()
        try:
            for process in processes.values():
                process.join(TIMEOUT_SECONDS)
        finally:
            for process in processes.values():
                process.kill()
        return [
            CompletedProcess(arguments, process.exitcode, *map(Path.read_text, logs))
            for logs, process in processes.items()
        ]


def _run_child(arguments, setup, environment, directory, logs):
    os.environ.update(environment)
    os.chdir(directory)
    sys.stdout, sys.stderr = (path.open("w", buffering=1) for path in logs)
    MODELS.update(BUILDERS)
    if setup:
        setup()
    cli.main(arguments)


# The `setup` functions. They are defined here because a child cannot import a test module.


def accept_every_round():
    adaptation.detect_regression, adaptation.MIN_STEPS = lambda *rounds: "", 1
    FusionModel.linker = None  # its fit takes longer than the round


def use_small_parts():
    resuming.PART_ROW_COUNT = 8


def save_tested_features(path):
    compare_methods = evaluator.compare_methods

    def save_and_compare(sightings, *args, **kwargs):
        sightings.save(path)
        return compare_methods(sightings, *args, **kwargs)

    evaluator.compare_methods = save_and_compare


def kill_during_step(step_index):
    _kill_at_call(TrainingEngine, "_step_optimizer", step_index)


def kill_during_save(save_index):
    """Kill the process when a checkpoint is written under its temporary name but not renamed."""
    _kill_at_call(os, "replace", save_index, lambda source, target: "pth.tar" in str(target))


def _kill_at_call(owner, name, call_index, is_counted=lambda *args: True):
    original, call_indices = getattr(owner, name), count()

    def kill_or_call(*args):
        if is_counted(*args) and next(call_indices) == call_index:
            os.kill(os.getpid(), signal.SIGKILL)
        return original(*args)

    setattr(owner, name, kill_or_call)
