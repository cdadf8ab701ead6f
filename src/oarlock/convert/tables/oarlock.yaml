# torch.distributed to oarlock. docs/convert.md describes the format, and docs/torch-distributed.md the targets.
version: 1
target: oarlock
sources: [torch.distributed]

modules:
  oarlock: ol
  oarlock.compat: compat
  oarlock.compat.checkpoint: dcp
  oarlock.compat.functional: dist_nn
  oarlock.compat.state_dict: dist_state
  oarlock.rpc: rpc
  oarlock.rpc.autograd: dist_autograd

aliases:
  torch.distributed.distributed_c10d: torch.distributed
  torch.distributed.DeviceMesh: torch.distributed.device_mesh.DeviceMesh
  torch.distributed.init_device_mesh: torch.distributed.device_mesh.init_device_mesh
  torch.distributed._tensor: torch.distributed.tensor
  torch.distributed.tensor.DeviceMesh: torch.distributed.device_mesh.DeviceMesh
  torch.distributed.tensor.init_device_mesh: torch.distributed.device_mesh.init_device_mesh
  torch.distributed.tensor.device_mesh: torch.distributed.device_mesh
  torch.distributed.tensor._api: torch.distributed.tensor
  torch.distributed._tensor.api: torch.distributed.tensor
  torch.distributed.tensor.placement_types: torch.distributed.tensor
  torch.distributed.tensor.parallel.api: torch.distributed.tensor.parallel
  torch.distributed.tensor.parallel.style: torch.distributed.tensor.parallel
  torch.distributed.tensor.parallel.loss: torch.distributed.tensor.parallel
  torch.distributed.rpc.api: torch.distributed.rpc
  torch.distributed.rpc.options: torch.distributed.rpc
  torch.distributed.rpc.backend_registry.BackendType: torch.distributed.rpc.BackendType
  torch.distributed.optim.optimizer: torch.distributed.optim
  torch.distributed.nn.api.remote_module: torch.distributed.nn
  torch.distributed.nn.all_reduce: torch.distributed.nn.functional.all_reduce
  torch.distributed.nn.broadcast: torch.distributed.nn.functional.broadcast
  torch.distributed.nn.all_gather: torch.distributed.nn.functional.all_gather
  torch.distributed.nn.reduce_scatter: torch.distributed.nn.functional.reduce_scatter
  torch.distributed.nn.all_to_all: torch.distributed.nn.functional.all_to_all
  torch.distributed.nn.all_to_all_single: torch.distributed.nn.functional.all_to_all_single
  torch.distributed.nn.reduce: torch.distributed.nn.functional.reduce
  torch.distributed.nn.gather: torch.distributed.nn.functional.gather
  torch.distributed.nn.scatter: torch.distributed.nn.functional.scatter
  torch.distributed.nn.ReduceOp: torch.distributed.ReduceOp
  torch.distributed.nn.functional.ReduceOp: torch.distributed.ReduceOp
  torch.distributed.nn.group: torch.distributed.group
  torch.distributed.nn.functional.group: torch.distributed.group
  torch.distributed.checkpoint.api: torch.distributed.checkpoint
  torch.distributed.checkpoint.state_dict_saver: torch.distributed.checkpoint
  torch.distributed.checkpoint.state_dict_loader: torch.distributed.checkpoint
  torch.distributed.checkpoint.filesystem: torch.distributed.checkpoint
  torch.distributed.checkpoint.default_planner: torch.distributed.checkpoint
  torch.distributed.checkpoint.metadata: torch.distributed.checkpoint
  torch.distributed.checkpoint.planner: torch.distributed.checkpoint
  torch.distributed.checkpoint.storage: torch.distributed.checkpoint
  torch.distributed.checkpoint.optimizer: torch.distributed.checkpoint
  torch.distributed.checkpoint.hf_storage: torch.distributed.checkpoint
  torch.distributed._shard.checkpoint: torch.distributed.checkpoint

rules:
  # Process groups. They stay PyTorch's kind, on the "oarlock" backend.
  torch.distributed.init_process_group:
    to: oarlock.compat.init_process_group
    note: Gloo and NCCL become the "oarlock" backend.
  torch.distributed.get_rank: oarlock.compat.get_rank
  torch.distributed.get_world_size: oarlock.compat.get_world_size
  torch.distributed.destroy_process_group: oarlock.compat.destroy_process_group
  torch.distributed.is_available: oarlock.compat.is_available
  torch.distributed.is_initialized: oarlock.compat.is_initialized
  torch.distributed.new_group: oarlock.compat.new_group
  torch.distributed.new_subgroups: oarlock.compat.new_subgroups
  torch.distributed.new_subgroups_by_enumeration: oarlock.compat.new_subgroups_by_enumeration
  torch.distributed.get_backend: oarlock.compat.get_backend
  torch.distributed.get_backend_config: oarlock.compat.get_backend_config
  torch.distributed.get_global_rank: oarlock.compat.get_global_rank
  torch.distributed.get_group_rank: oarlock.compat.get_group_rank
  torch.distributed.get_process_group_ranks: oarlock.compat.get_process_group_ranks
  torch.distributed.group: oarlock.compat.group
  torch.distributed.GroupMember: oarlock.compat.GroupMember
  torch.distributed.ProcessGroup: oarlock.compat.ProcessGroup
  torch.distributed.split_group: &nccl_only
    unsupported: Only NCCL has it. Use new_group.
  torch.distributed.shrink_group: *nccl_only
  torch.distributed.ProcessGroupGloo:
    unsupported: It makes a Gloo group directly. Use new_group.

  # Collectives
  torch.distributed.all_reduce: oarlock.compat.all_reduce
  torch.distributed.broadcast: oarlock.compat.broadcast
  torch.distributed.all_gather: oarlock.compat.all_gather
  torch.distributed.reduce_scatter: oarlock.compat.reduce_scatter
  torch.distributed.all_to_all: oarlock.compat.all_to_all
  torch.distributed.reduce: oarlock.compat.reduce
  torch.distributed.gather: oarlock.compat.gather
  torch.distributed.scatter: oarlock.compat.scatter
  torch.distributed.send: oarlock.compat.send
  torch.distributed.recv: oarlock.compat.recv
  torch.distributed.barrier: oarlock.compat.barrier
  torch.distributed.ReduceOp:
    to: oarlock.compat.ReduceOp
    members: [SUM, AVG, PRODUCT, MIN, MAX, BAND, BOR, BXOR, RedOpType]
  torch.distributed.reduce_op:
    to: oarlock.compat.ReduceOp
    members: [SUM, AVG, PRODUCT, MIN, MAX, BAND, BOR, BXOR]
  torch.distributed.Work: oarlock.compat.Work
  torch.distributed.isend: oarlock.compat.isend
  torch.distributed.irecv: oarlock.compat.irecv
  torch.distributed.P2POp: oarlock.compat.P2POp
  torch.distributed.batch_isend_irecv: oarlock.compat.batch_isend_irecv
  torch.distributed.monitored_barrier: oarlock.compat.monitored_barrier
  torch.distributed.all_gather_single: oarlock.compat.all_gather_single
  torch.distributed.all_gather_into_tensor: oarlock.compat.all_gather_into_tensor
  torch.distributed.all_gather_coalesced: oarlock.compat.all_gather_coalesced
  torch.distributed.all_reduce_coalesced: oarlock.compat.all_reduce_coalesced
  torch.distributed.all_to_all_single: oarlock.compat.all_to_all_single
  torch.distributed.reduce_scatter_single: oarlock.compat.reduce_scatter_single
  torch.distributed.reduce_scatter_tensor: oarlock.compat.reduce_scatter_tensor
  torch.distributed.all_gather_object: oarlock.compat.all_gather_object
  torch.distributed.gather_object: oarlock.compat.gather_object
  torch.distributed.broadcast_object_list: oarlock.compat.broadcast_object_list
  torch.distributed.scatter_object_list: oarlock.compat.scatter_object_list
  torch.distributed.send_object_list: oarlock.compat.send_object_list
  torch.distributed.recv_object_list: oarlock.compat.recv_object_list
  torch.distributed._all_gather_base: oarlock.compat.all_gather_into_tensor
  torch.distributed._reduce_scatter_base: oarlock.compat.reduce_scatter_tensor
  torch.distributed.nn.functional.all_reduce: oarlock.compat.functional.all_reduce
  torch.distributed.nn.functional.broadcast: oarlock.compat.functional.broadcast
  torch.distributed.nn.functional.all_gather: oarlock.compat.functional.all_gather
  torch.distributed.nn.functional.reduce_scatter: oarlock.compat.functional.reduce_scatter
  torch.distributed.nn.functional.all_to_all: oarlock.compat.functional.all_to_all
  torch.distributed.nn.functional.all_to_all_single: oarlock.compat.functional.all_to_all_single
  torch.distributed.nn.functional.reduce: oarlock.compat.functional.reduce
  torch.distributed.nn.functional.gather: oarlock.compat.functional.gather
  torch.distributed.nn.functional.scatter: oarlock.compat.functional.scatter
  torch.distributed.supports_complex:
    keep: It only describes a reduction.

  # RPC
  torch.distributed.rpc.init_rpc:
    to: oarlock.rpc.init_rpc
    args: name, backend=None, rank=-1, world_size=None, rpc_backend_options=None
    to_args: name, rank=None, world_size=None, master_endpoint=None, *, rpc_backend_options=None, backend=None
    as_value: oarlock.compat.init_rpc
  torch.distributed.rpc.rpc_sync:
    to: oarlock.rpc.rpc_sync
    args: to, func, args=None, kwargs=None, timeout=-1.0
    rename: {func: fn}
    as_value: oarlock.compat.rpc_sync
  torch.distributed.rpc.rpc_async:
    to: oarlock.rpc.rpc_async
    args: to, func, args=None, kwargs=None, timeout=-1.0
    rename: {func: fn}
    as_value: oarlock.compat.rpc_async
  torch.distributed.rpc.remote:
    to: oarlock.rpc.remote
    args: to, func, args=None, kwargs=None, timeout=-1.0
    rename: {func: fn}
    as_value: oarlock.compat.remote
  torch.distributed.rpc.get_worker_info:
    to: oarlock.rpc.get_worker_info
    args: worker_name=None
    rename: {worker_name: name}
    as_value: oarlock.compat.get_worker_info
  torch.distributed.rpc.TensorPipeRpcBackendOptions:
    to: oarlock.rpc.TensorPipeRpcBackendOptions
    args: "*, num_worker_threads=16, rpc_timeout=60.0, init_method='env://', device_maps=None, devices=None, _transports=None, _channels=None"
    drop: [_transports, _channels]
    refuse:
      device_maps: a GPU's tensor arrives on the receiver's own device
      devices: a GPU's tensor arrives on the receiver's own device
    pure: true
  torch.distributed.rpc.PyRRef: oarlock.rpc.RRef
  torch.distributed.rpc.BackendType: {to: oarlock.rpc.BackendType, members: [TENSORPIPE]}
  torch.distributed.rpc.shutdown: oarlock.rpc.shutdown
  torch.distributed.rpc.is_available: oarlock.rpc.is_available
  torch.distributed.rpc.RRef: oarlock.rpc.RRef
  torch.distributed.rpc.WorkerInfo: oarlock.rpc.WorkerInfo
  torch.distributed.rpc.RpcBackendOptions: oarlock.rpc.RpcBackendOptions
  torch.distributed.rpc.functions.async_execution: oarlock.rpc.functions.async_execution
  torch.distributed.autograd.context: oarlock.rpc.autograd.context
  torch.distributed.autograd.backward: oarlock.rpc.autograd.backward
  torch.distributed.autograd.get_gradients: oarlock.rpc.autograd.get_gradients
  torch.distributed.autograd.is_available: oarlock.rpc.is_available
  torch.distributed.optim.DistributedOptimizer: oarlock.compat.DistributedOptimizer
  torch.distributed.nn.RemoteModule: oarlock.compat.RemoteModule
  torch.distributed.rpc.backend_registry.*: &one_rpc
    unsupported: oarlock's RPC has one backend, and nothing to plug in.
  torch.distributed.rpc.AllGatherStates: *one_rpc
  torch.distributed.rpc.method_factory: *one_rpc
  torch.distributed.rpc.new_method: *one_rpc

  # Device meshes and DTensor
  torch.distributed.device_mesh.DeviceMesh: oarlock.compat.DeviceMesh
  torch.distributed.device_mesh.init_device_mesh: oarlock.compat.init_device_mesh
  torch.distributed.tensor.DTensor:
    to: oarlock.compat.DTensor
    members: [from_local, to_local, full_tensor, redistribute]
    note: In isinstance it stands for DistTensor and DTensor alike.
  torch.distributed.tensor.DTensor.from_local: oarlock.compat.DTensor.from_local
  torch.distributed.tensor.distribute_tensor: oarlock.compat.distribute_tensor
  torch.distributed.tensor.distribute_module: oarlock.compat.distribute_module
  torch.distributed.tensor.Placement: oarlock.compat.Placement
  torch.distributed.tensor.Replicate: oarlock.compat.Replicate
  torch.distributed.tensor.Shard: oarlock.compat.Shard
  torch.distributed.tensor.Partial: oarlock.compat.Partial
  torch.distributed.tensor.empty: oarlock.compat.empty
  torch.distributed.tensor.zeros: oarlock.compat.zeros
  torch.distributed.tensor.ones: oarlock.compat.ones
  torch.distributed.tensor.full: oarlock.compat.full
  torch.distributed.tensor.rand: oarlock.compat.rand
  torch.distributed.tensor.randn: oarlock.compat.randn
  torch.distributed.tensor.parallel.parallelize_module: oarlock.compat.parallelize_module
  torch.distributed.tensor.parallel.ParallelStyle: oarlock.compat.ParallelStyle
  torch.distributed.tensor.parallel.ColwiseParallel: oarlock.compat.ColwiseParallel
  torch.distributed.tensor.parallel.RowwiseParallel: oarlock.compat.RowwiseParallel
  torch.distributed.tensor.parallel.SequenceParallel: oarlock.compat.SequenceParallel
  torch.distributed.tensor.parallel.PrepareModuleInput: oarlock.compat.PrepareModuleInput
  torch.distributed.tensor.parallel.PrepareModuleOutput: oarlock.compat.PrepareModuleOutput
  torch.distributed.tensor.parallel.PrepareModuleInputOutput: oarlock.compat.PrepareModuleInputOutput
  torch.distributed.tensor.parallel.loss_parallel: oarlock.compat.loss_parallel
  torch.distributed.tensor.experimental.local_map: oarlock.compat.local_map
  torch.distributed.tensor.debug.visualize_sharding: oarlock.compat.visualize_sharding
  torch.distributed.tensor.experimental.implicit_replication:
    keep: Plain tensors count as replicated anyway.
  torch.distributed.tensor._utils.compute_local_shape_and_global_offset: &placements
    keep: It works on meshes and placements, which stay PyTorch's.
  torch.distributed.tensor.placement_types._StridedShard: *placements
  torch.distributed.device_mesh._mesh_resources: *placements
  torch.distributed.tensor.debug.CommDebugMode:
    unsupported: It counts DTensor's collectives alone. Use ol.record().
  torch.distributed.tensor.experimental.register_sharding:
    unsupported: oarlock's rules are written as factors. Use ol.add_rule.
  torch.distributed.tensor.experimental.context_parallel:
    unsupported: oarlock has no ring attention.

  # Checkpoints, which are then in oarlock's format
  torch.distributed.checkpoint.save: oarlock.compat.checkpoint.save
  torch.distributed.checkpoint.async_save: oarlock.compat.checkpoint.async_save
  torch.distributed.checkpoint.load: oarlock.compat.checkpoint.load
  torch.distributed.checkpoint.save_state_dict: oarlock.compat.checkpoint.save_state_dict
  torch.distributed.checkpoint.load_state_dict: oarlock.compat.checkpoint.load_state_dict
  torch.distributed.checkpoint.FileSystemWriter: oarlock.compat.checkpoint.FileSystemWriter
  torch.distributed.checkpoint.FileSystemReader: oarlock.compat.checkpoint.FileSystemReader
  torch.distributed.checkpoint.DefaultSavePlanner: oarlock.compat.checkpoint.DefaultSavePlanner
  torch.distributed.checkpoint.DefaultLoadPlanner: oarlock.compat.checkpoint.DefaultLoadPlanner
  torch.distributed.checkpoint.CheckpointException: oarlock.compat.checkpoint.CheckpointException
  torch.distributed.checkpoint.stateful.Stateful: oarlock.compat.checkpoint.Stateful
  torch.distributed.checkpoint.format_utils.dcp_to_torch_save: oarlock.compat.checkpoint.dcp_to_torch_save
  torch.distributed.checkpoint.format_utils.torch_save_to_dcp: oarlock.compat.checkpoint.torch_save_to_dcp
  torch.distributed.checkpoint.state_dict.StateDictOptions: oarlock.compat.state_dict.StateDictOptions
  torch.distributed.checkpoint.state_dict.get_state_dict: oarlock.compat.state_dict.get_state_dict
  torch.distributed.checkpoint.state_dict.get_model_state_dict: oarlock.compat.state_dict.get_model_state_dict
  torch.distributed.checkpoint.state_dict.get_optimizer_state_dict: oarlock.compat.state_dict.get_optimizer_state_dict
  torch.distributed.checkpoint.state_dict.set_state_dict: oarlock.compat.state_dict.set_state_dict
  torch.distributed.checkpoint.state_dict.set_model_state_dict: oarlock.compat.state_dict.set_model_state_dict
  torch.distributed.checkpoint.state_dict.set_optimizer_state_dict: oarlock.compat.state_dict.set_optimizer_state_dict
  torch.distributed.checkpoint.Metadata: &described
    keep: It only describes values.
  torch.distributed.checkpoint.TensorStorageMetadata: *described
  torch.distributed.checkpoint.BytesStorageMetadata: *described
  torch.distributed.checkpoint.ChunkStorageMetadata: *described
  torch.distributed.checkpoint.metadata.STATE_DICT_TYPE: *described
  torch.distributed.checkpoint.stateful.StatefulT: *described
  torch.distributed.checkpoint.state_dict.FQNS_T: *described
  torch.distributed.checkpoint.state_dict.PrimitiveType: *described
  torch.distributed.checkpoint.state_dict.ValueType: *described
  torch.distributed.checkpoint.state_dict.DictValueType: *described
  torch.distributed.checkpoint.state_dict.ListDictValueType: *described
  torch.distributed.checkpoint.state_dict.OptimizerStateType: *described
  torch.distributed.checkpoint.state_dict_saver.AsyncCheckpointerType: *described
  torch.distributed.checkpoint.SavePlanner: &own_files
    unsupported: oarlock plans and writes its own files.
  torch.distributed.checkpoint.LoadPlanner: *own_files
  torch.distributed.checkpoint.SavePlan: *own_files
  torch.distributed.checkpoint.LoadPlan: *own_files
  torch.distributed.checkpoint.ReadItem: *own_files
  torch.distributed.checkpoint.WriteItem: *own_files
  torch.distributed.checkpoint.StorageReader: *own_files
  torch.distributed.checkpoint.StorageWriter: *own_files
  torch.distributed.checkpoint.staging.*: *own_files
  torch.distributed.checkpoint.format_utils.BroadcastingTorchSaveReader: *own_files
  torch.distributed.checkpoint.format_utils.DynamicMetaLoadPlanner: *own_files
  torch.distributed.checkpoint.HuggingFaceStorageReader: &hugging_face
    unsupported: Give the folder to ol.load_state_dict, or write one with ol.save_pretrained.
  torch.distributed.checkpoint.QuantizedHuggingFaceStorageReader: *hugging_face
  torch.distributed.checkpoint.HuggingFaceStorageWriter: *hugging_face
  torch.distributed.checkpoint.load_sharded_optimizer_state_dict:
    unsupported: It reads PyTorch's format. ol.load_state_dict fills a fresh optimizer.

  # What stays as it is
  torch.nn.parallel.DistributedDataParallel: &own_batch
    keep: Each rank has its own batch, which is not what a plain tensor means to oarlock. It runs on the "oarlock" backend.
  torch.utils.data.DistributedSampler: *own_batch
  torch.utils.data.distributed.DistributedSampler: *own_batch
  torch.distributed.fsdp.*: *own_batch
  torch.distributed._composable.*: *own_batch
  torch.distributed.algorithms.*: *own_batch
  torch.distributed.optim.ZeroRedundancyOptimizer: *own_batch
  torch.distributed.optim.PostLocalSGDOptimizer: *own_batch
  torch.distributed.optim.as_functional_optim: *own_batch
  torch.distributed.GradBucket: *own_batch
  torch.distributed.BuiltinCommHookType: *own_batch
  torch.distributed.Reducer: *own_batch
  torch.distributed.Logger: *own_batch
  torch.distributed.fsdp.DataParallelMeshDims:
    unsupported: It takes DTensors on a whole mesh, where converted calls make DistTensors. Put them on slices of it.
  torch.distributed.pipelining.*: &on_backend
    keep: It runs on the "oarlock" backend.
  torch.distributed._functional_collectives.*: *on_backend
  torch.distributed.collective_utils.*: *on_backend
  torch.distributed.utils.*: *on_backend
  torch.distributed.breakpoint: *on_backend
  torch.distributed.AllToAllOptions: *on_backend
  torch.distributed.AllreduceCoalescedOptions: *on_backend
  torch.distributed.AllreduceOptions: *on_backend
  torch.distributed.BarrierOptions: *on_backend
  torch.distributed.BroadcastOptions: *on_backend
  torch.distributed.GatherOptions: *on_backend
  torch.distributed.ReduceOptions: *on_backend
  torch.distributed.ReduceScatterOptions: *on_backend
  torch.distributed.ScatterOptions: *on_backend
  torch.distributed._broadcast_coalesced: *on_backend
  torch.distributed.get_pg_count: &groups
    keep: It asks about PyTorch's groups, which converted programs still have.
  torch.distributed.GroupName: *groups
  torch.distributed.RankType: *groups
  torch.distributed.record_comm: *groups
  torch.distributed.distributed_c10d._get_default_group: *groups
  torch.distributed.distributed_c10d._get_default_store: *groups
  torch.distributed.distributed_c10d._get_pg_default_device: *groups
  torch.distributed.distributed_c10d._world: *groups
  torch.distributed.Store: &starting
    keep: PyTorch still starts the ranks and lets them meet.
  torch.distributed.TCPStore: *starting
  torch.distributed.FileStore: *starting
  torch.distributed.HashStore: *starting
  torch.distributed.PrefixStore: *starting
  torch.distributed.QueueEmptyError: *starting
  torch.distributed.rendezvous: *starting
  torch.distributed.register_rendezvous_handler: *starting
  torch.distributed.get_node_local_rank: *starting
  torch.distributed.is_torchelastic_launched: *starting
  torch.distributed.default_pg_timeout: *starting
  torch.distributed.constants.*: *starting
  torch.distributed.elastic.*: *starting
  torch.distributed.launcher.*: *starting
  torch.distributed.launch.*: *starting
  torch.distributed.run.*: *starting
  torch.distributed.argparse_util.*: *starting
  torch.distributed.Backend: &installation
    keep: It describes the installed PyTorch.
  torch.distributed.BackendConfig: *installation
  torch.distributed.is_backend_available: *installation
  torch.distributed.is_gloo_available: *installation
  torch.distributed.is_nccl_available: *installation
  torch.distributed.is_mpi_available: *installation
  torch.distributed.is_ucc_available: *installation
  torch.distributed.is_xccl_available: *installation
  torch.distributed.get_default_backend_for_device: *installation
  torch.distributed.DebugLevel: *installation
  torch.distributed.get_debug_level: *installation
  torch.distributed.set_debug_level: *installation
  torch.distributed.set_debug_level_from_env: *installation
  torch.distributed.DistError: &errors
    keep: Starting a job can raise it. A collective that fails raises ol.CommError, also a RuntimeError.
  torch.distributed.DistNetworkError: *errors
  torch.distributed.DistStoreError: *errors
  torch.distributed.DistBackendError: *errors
