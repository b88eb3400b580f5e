"""Programs that run as processes of their own, and save what they find."""

import socket
import subprocess
import sys
from pathlib import Path

import jaxrl_recover as rr


def run_processes(module, folder, *argument_lists):
    command, root = (sys.executable, "-m", module, folder), Path(__file__).parents[1]
    processes = [subprocess.Popen([*command, *rest], cwd=root) for rest in argument_lists]
    try:
        assert [process.wait(timeout=900) for process in processes] == [0] * len(processes)
    finally:
        for process in processes:
            process.kill()
    return [rr.load(folder / f"{rank}.safetensors") for rank in range(len(processes))]


def run_pair(module, folder):
    """Two that join by `jax.distributed`, on the loopback interface."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    return run_processes(module, folder, [address, "0"], [address, "1"])
