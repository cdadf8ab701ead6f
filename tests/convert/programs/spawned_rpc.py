"""Workers that learn where to meet, and how long to wait, from their options alone."""

import time

import torch.multiprocessing as mp
from torch.distributed import rpc


def work(rank):
    options = rpc.TensorPipeRpcBackendOptions(init_method="tcp://127.0.0.1:23171", rpc_timeout=5)
    rpc.init_rpc(f"w{rank}", rank=rank, world_size=2, rpc_backend_options=options)
    if rank == 0:
        late, patient = rpc.rpc_async(1, time.sleep, (6,)), rpc.rpc_async(1, time.sleep, (6,), timeout=0)
        try:
            late.wait()
        except RuntimeError:
            print("timed out", patient.wait(), rpc.get_worker_info())
    rpc.shutdown()


if __name__ == "__main__":
    mp.spawn(work, nprocs=2)
