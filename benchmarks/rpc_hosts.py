"""Time calls between two hosts: oarlock, which encrypts them, against torch.distributed.rpc, which does not.

Both run in the same two processes, and take turns. `rpc_calls.py` has the cases, and times them on one host.
"""

import os
import statistics
import warnings

from hosts import CABLE, on_two_hosts
from rpc_calls import CASES, ROUNDS, seconds_a_call
from timing import say
from torch.distributed import rpc as torch_rpc

import oarlock as ol

# Left to choose, PyTorch would see that these hosts share a kernel, and copy from one process to the other.
TORCH = {
    "one connection": {"_transports": ["uv"], "_channels": ["basic"]},
    "one connection, 2 threads": {"_transports": ["uv"], "_channels": ["basic"], "num_worker_threads": 2},
    "several connections": {"_transports": ["uv"], "_channels": ["mpt_uv", "basic"]},
}


def main():
    on_two_hosts(1)
    os.environ["TP_SOCKET_IFNAME"] = CABLE
    warnings.simplefilter("ignore")
    name, results = ["client", "server"][ol.rank()], {case: [] for case in CASES}
    ol.rpc.init_rpc(name)
    for setting, options in TORCH.items():
        options = torch_rpc.TensorPipeRpcBackendOptions(**options)
        torch_rpc.init_rpc(name, rank=ol.rank(), world_size=2, rpc_backend_options=options)
        for case in CASES if name == "client" else ():
            rounds = [[seconds_a_call(rpc, case) * 1e6 for rpc in (torch_rpc, ol.rpc)] for _ in range(ROUNDS)]
            results[case].append((*map(statistics.median, zip(*rounds, strict=True)), setting))
        torch_rpc.shutdown()
    ol.rpc.shutdown()
    say("microseconds a call         oarlock  PyTorch   ratio  PyTorch's best")
    for case in CASES if name == "client" else ():
        theirs, ours, setting = min(results[case])
        say(f"{case:26}{ours:9.0f}{theirs:9.0f}{theirs / ours:7.2f}x  {setting}")


if __name__ == "__main__":
    main()
