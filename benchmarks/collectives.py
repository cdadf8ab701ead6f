"""All-reduce on two ranks of one thread each: oarlock against Gloo and MPICH, taking turns in the same processes.

Run `python benchmarks/collectives.py`. MPICH needs the `bench` extra, and is left out where that is missing.
"""

import importlib.util
import os
import shutil
import socket
import statistics
import subprocess
import sys
import time

SIZES = {"4 KB": 4 << 10, "256 KB": 256 << 10, "16 MB": 16 << 20}
ROUNDS = 9
TURN = 0.08  # seconds that each contender gets in a round


def launch() -> None:
    search = os.pathsep.join([os.path.dirname(sys.executable), os.environ.get("PATH", "")])
    mpiexec = importlib.util.find_spec("mpi4py") and shutil.which("mpiexec", path=search)
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    if not mpiexec:
        command = [sys.executable, "-c", "from oarlock.cli import main; main()", "run", "-n", "2", __file__, "plain"]
    else:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "WORLD_SIZE": "2"}
        command = [mpiexec, "-launcher", "fork", "-hosts", "127.0.0.1", "-n", "2", sys.executable, __file__, "mpi"]
    sys.exit(subprocess.run(command, env=environment).returncode)


def measure(with_mpi: bool) -> None:
    if with_mpi:
        from mpi4py import MPI

        os.environ["RANK"] = str(MPI.COMM_WORLD.rank)
    import torch
    import torch.distributed as dist

    import oarlock as ol

    ol.init()
    dist.init_process_group("gloo")

    def median_seconds(call, repeats):
        ol.barrier()
        times = []
        for _ in range(repeats):
            start = time.perf_counter()
            call()
            times.append(time.perf_counter() - start)
        return statistics.median(times)

    def contenders(tensor):
        calls = {"oarlock": lambda: ol.all_reduce(tensor), "Gloo": lambda: dist.all_reduce(tensor)}
        if with_mpi:
            # MPICH at its best: buffers described beforehand, and the faster of its two forms.
            source, target = [tensor.numpy(), MPI.FLOAT], [tensor.numpy().copy(), MPI.FLOAT]
            calls["MPICH"] = lambda: MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, source)
            calls["MPICH, out of place"] = lambda: MPI.COMM_WORLD.Allreduce(source, target)
        return calls

    for label, size in SIZES.items():
        tensor = torch.zeros(size // 4)
        calls, repeats = contenders(tensor), {}
        for name, call in calls.items():
            count = torch.tensor(min(max(int(TURN / median_seconds(call, 5)), 5), 5000))
            ol.broadcast(count, 0)
            repeats[name] = int(count)
        rounds = [{name: median_seconds(call, repeats[name]) for name, call in calls.items()} for _ in range(ROUNDS)]
        best = {name: statistics.median(times[name] for times in rounds) for name in calls}
        if with_mpi:
            best["MPICH"] = min(best["MPICH"], best.pop("MPICH, out of place"))
        ours = best.pop("oarlock")
        tensor.fill_(ol.rank() + 1)
        ol.all_reduce(tensor)
        assert (tensor == 3).all()
        if ol.rank() == 0:
            peers = "".join(f"   {name} {time * 1e6:9.1f} us ({time / ours:5.2f}x)" for name, time in best.items())
            print(f"all-reduce {label:>6}:  oarlock {ours * 1e6:7.1f} us{peers}")
    dist.destroy_process_group()


if __name__ == "__main__":
    if len(sys.argv) == 1:
        launch()
    else:
        measure(sys.argv[1] == "mpi")
