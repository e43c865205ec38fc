"""Process groups that persist across tests, since starting one costs more than most tests."""

import gc
import multiprocessing
import os
import time
import traceback
from multiprocessing.connection import wait

import torch
from lightning.fabric.plugins.environments.lightning import find_free_network_port

LOOPBACK_ENVIRONMENT = {
    "MASTER_ADDR": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
}
TIMEOUT_SECONDS = float(os.environ.get("LIGHTNING_ADV_TIMEOUT", 400))


class RankPool:
    """`pool(function, *args)` calls the function on every rank and returns the results. A timeout fails the test."""

    def __init__(self, size, accelerator="cpu"):
        self.size = size
        self.accelerator = accelerator
        self.processes = []
        self.pipes = []
        self.context = multiprocessing.get_context("fork" if accelerator == "cpu" else "spawn")

    def __call__(self, function, *args, **kwargs):
        results = {}
        try:
            self._send(_call_and_save, function, args, kwargs)
            while pending := [pipe for pipe in self.pipes if pipe not in results]:
                ready = wait(pending, TIMEOUT_SECONDS)
                assert ready, f"no rank answered within {TIMEOUT_SECONDS} s"
                for pipe in ready:
                    failure, results[pipe] = torch.load(pipe.recv(), weights_only=False)
                    assert failure is None, f"rank {self.pipes.index(pipe)} failed:\n{failure}"
        except BaseException:
            self.close()
            raise
        return [results[pipe] for pipe in self.pipes]

    def collect_exit_codes(self, function, *args):
        """Call `function` and exit, with no launcher to terminate the other ranks. `None` marks a timeout."""
        try:
            self._send(_call_and_exit, function, args)
            deadline = time.monotonic() + TIMEOUT_SECONDS
            for process in self.processes:
                process.join(max(deadline - time.monotonic(), 0))
            return [process.exitcode for process in self.processes]
        finally:
            self.close()

    def _send(self, *call):
        if not self.processes:
            self._start()
        for pipe in self.pipes:
            pipe.send((os.getcwd(), *call))

    def _start(self):
        port = str(find_free_network_port())
        for rank in range(self.size):
            parent_pipe, child_pipe = self.context.Pipe()
            environment = LOOPBACK_ENVIRONMENT | {"MASTER_PORT": port, "LOCAL_RANK": str(rank), "RANKS": str(self.size)}
            environment["ACCELERATOR"] = self.accelerator
            self.processes.append(self.context.Process(target=_serve, args=(child_pipe, environment), daemon=True))
            self.processes[-1].start()
            self.pipes.append(parent_pipe)
            child_pipe.close()

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.processes = []
        self.pipes = []


def is_sharing_gpu():
    """Return whether there are more ranks than GPUs."""
    return os.environ.get("ACCELERATOR") == "cuda" and torch.cuda.device_count() < int(os.environ.get("RANKS", 1))


def _serve(pipe, environment):
    os.environ.update(environment)
    torch.set_num_threads(1)
    gc.freeze()  # Collections would otherwise traverse, and copy, every page inherited from the parent.
    if is_sharing_gpu():  # NCCL needs one GPU per rank.
        torch.distributed.init_process_group(
            "gloo", rank=int(environment["LOCAL_RANK"]), world_size=int(environment["RANKS"])
        )
    while True:
        directory, handler, *call = pipe.recv()
        os.chdir(directory)
        torch.manual_seed(0)
        pipe.send(handler(*call))


def _call_and_save(function, args, kwargs):
    try:
        result = None, function(*args, **kwargs)
    except BaseException:
        result = traceback.format_exc(), None
    path = os.path.abspath(f"result-{os.environ['LOCAL_RANK']}.pt")
    torch.save(result, path)
    return path


def _call_and_exit(function, args):
    function(*args)
    raise SystemExit(0)
