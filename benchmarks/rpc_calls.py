"""Time calls between two workers on one host: oarlock against torch.distributed.rpc.

Each library gets its own pair of processes, and they take turns, so that a busy moment hits all of them.
PyTorch's are paused between turns: its shared-memory transport spins when idle, and would slow whoever was timed.
"""

import contextlib
import multiprocessing
import os
import secrets
import signal
import socket
import statistics
import time
import warnings

import torch

ROUNDS = 5
SECONDS_A_TURN = 0.15
PIPELINED = 500
ECHOES = {"echo, 16 bytes": 4, "echo, 1 MB": 1 << 18, "echo, 16 MB": 1 << 22}
CASES = [*ECHOES, f"{PIPELINED} small calls at once"]

# PyTorch's speed depends on its transport, and which is best differs by size, so it is timed with each.
TORCH = {
    "default": {},
    "shm, cma": {"_transports": ["shm"], "_channels": ["cma"]},
    "shm, basic": {"_transports": ["shm"], "_channels": ["basic"]},
    "tcp, 2 threads": {"_transports": ["uv"], "_channels": ["basic"], "num_worker_threads": 2},
    "default, 2 threads": {"num_worker_threads": 2},
}


def echo(x):
    return x


def seconds_a_call(rpc, case):
    x = torch.rand(ECHOES.get(case, 4))
    times, end = [], time.perf_counter() + SECONDS_A_TURN
    while len(times) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        if case in ECHOES:
            results = [rpc.rpc_sync("server", echo, args=(x,))]
        else:
            results = torch.futures.wait_all([rpc.rpc_async("server", echo, args=(x,)) for _ in range(PIPELINED)])
        times.append((time.perf_counter() - start) / len(results))
    assert torch.equal(results[-1], x)
    return statistics.median(times)


def work(library, rank, environment, pipe):
    os.environ.update(environment)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    if library in TORCH:
        from torch.distributed import rpc
    else:
        from oarlock import rpc
    options = rpc.TensorPipeRpcBackendOptions(**TORCH.get(library, {}))
    rpc.init_rpc(["client", "server"][rank], rank=rank, world_size=2, rpc_backend_options=options)
    pipe.send("ready")
    while True:
        pipe.send(seconds_a_call(rpc, pipe.recv()))


def start(context, library, cleanup):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    environment = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "GLOO_SOCKET_IFNAME": "lo",
        "TP_SOCKET_IFNAME": "lo",
        "OARLOCK_SECRET": secrets.token_hex(32),
    }
    pipes, processes = [], []
    for rank in range(2):
        ours, theirs = context.Pipe()
        processes.append(context.Process(target=work, args=(library, rank, environment, theirs), daemon=True))
        processes[-1].start()
        cleanup.callback(processes[-1].kill)
        pipes.append(ours)
    for pipe in pipes:
        cleanup.enter_context(pipe).recv()

    def signal_torch(number):
        for process in processes if library in TORCH else []:
            os.kill(process.pid, number)

    def take_turn(case):
        signal_torch(signal.SIGCONT)
        pipes[0].send(case)
        seconds = pipes[0].recv()
        signal_torch(signal.SIGSTOP)
        return seconds * 1e6

    signal_torch(signal.SIGSTOP)
    return take_turn


def main():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch"])
    with contextlib.ExitStack() as cleanup:
        jobs = {library: start(context, library, cleanup) for library in ["oarlock", *TORCH]}
        print("microseconds a call         oarlock  PyTorch  ratio  PyTorch's best")
        for case in CASES:
            rounds = [{library: take_turn(case) for library, take_turn in jobs.items()} for _ in range(ROUNDS)]
            us = {library: statistics.median(times[library] for times in rounds) for library in jobs}
            best = min(TORCH, key=us.get)
            print(
                f"{case:26}{us['oarlock']:9.0f}{us[best]:9.0f}{us[best] / us['oarlock']:6.1f}x"
                f"  {best} (default: {us['default']:.0f})"
            )


if __name__ == "__main__":
    main()
