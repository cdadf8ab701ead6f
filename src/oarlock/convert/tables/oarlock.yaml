# torch.distributed to oarlock. docs/convert.md describes the format.
version: 1
target: oarlock
sources: [torch.distributed]

modules:
  oarlock: ol
  oarlock.rpc: rpc

aliases:
  torch.distributed.distributed_c10d: torch.distributed
  torch.distributed._tensor: torch.distributed.tensor

rules:
  torch.distributed.init_process_group:
    args: backend=None, init_method=None, timeout=None, world_size=-1, rank=-1, store=None, group_name='', pg_options=None, device_id=None, _ranks=None
    values: {backend: {gloo: oarlock, nccl: oarlock}}
    wrap: {backend: "{}"}
    defaults: {backend: oarlock}
  torch.distributed.ReduceOp: {to: oarlock.ReduceOp, members: [SUM, MAX, MIN]}
  torch.distributed.rpc.RRef: oarlock.rpc.RRef
  torch.distributed.rpc.rpc_sync:
    args: to, func, args=None, kwargs=None, timeout=-1.0
    to: oarlock.rpc.rpc_sync
    rename: {func: fn}
  torch.distributed.fsdp.fully_shard: {keep: Each rank has its own batch.}
  torch.distributed.pipelining.*: {unsupported: oarlock has no pipeline schedules}
