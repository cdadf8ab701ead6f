# PyTorch to Paddle. docs/convert.md describes the format. A rule names Paddle's own function where that means the same
# in 2.6.2 and 3.3.1, and otherwise one in support/paddle_support, which is written beside the output.
version: 1
target: paddle
sources: [torch]
standalone: true
support: [paddle_support]

modules:
  paddle: paddle
  paddle.distributed: paddle_dist
  paddle_support: paddle_support
  paddle_support.distributed: dist
  paddle_support.dtensor: dtensor
  paddle_support.futures: futures
  paddle_support.launch: launch
  paddle_support.rpc: rpc
  multiprocessing: multiprocessing

aliases:
  torch.distributed.distributed_c10d: torch.distributed
  torch.distributed.DeviceMesh: torch.distributed.device_mesh.DeviceMesh
  torch.distributed.init_device_mesh: torch.distributed.device_mesh.init_device_mesh
  torch.distributed.reduce_op: torch.distributed.ReduceOp
  torch.distributed._tensor: torch.distributed.tensor
  torch.distributed.tensor.DeviceMesh: torch.distributed.device_mesh.DeviceMesh
  torch.distributed.tensor.init_device_mesh: torch.distributed.device_mesh.init_device_mesh
  torch.distributed.tensor.placement_types: torch.distributed.tensor
  torch.distributed.rpc.api: torch.distributed.rpc

rules:
  # Process groups
  torch.distributed.init_process_group:
    to: paddle_support.distributed.init_process_group
    args: backend=None, init_method=None, timeout=None, world_size=-1, rank=-1, store=None, group_name='', pg_options=None, device_id=None, _ranks=None
    to_args: backend=None, init_method=None, *, world_size=-1, rank=-1
    drop: [timeout, group_name, device_id]
    refuse:
      store: Paddle makes its own store
      pg_options: Paddle's backends take other options
      _ranks: Paddle's default group holds every rank
  torch.distributed.new_group:
    to: paddle_support.distributed.new_group
    args: ranks=None, timeout=None, backend=None, pg_options=None, use_local_synchronization=False, group_desc=None, device_id=None, sort_ranks=True
    drop: [timeout, backend, group_desc, device_id]
    refuse:
      pg_options: Paddle's backends take other options
      use_local_synchronization: in Paddle every rank must make each group
      sort_ranks: Paddle always sorts them
  torch.distributed.destroy_process_group: paddle_support.distributed.destroy_process_group
  torch.distributed.is_available: paddle.distributed.is_available
  torch.distributed.is_initialized: paddle_support.distributed.is_initialized
  torch.distributed.get_rank: paddle_support.distributed.get_rank
  torch.distributed.get_world_size: paddle_support.distributed.get_world_size
  torch.distributed.get_backend: paddle_support.distributed.get_backend
  torch.distributed.get_global_rank: paddle_support.distributed.get_global_rank
  torch.distributed.get_group_rank: paddle_support.distributed.get_group_rank
  torch.distributed.get_process_group_ranks: paddle_support.distributed.get_process_group_ranks
  torch.distributed.Backend: {to: paddle_support.distributed.Backend, members: [GLOO, NCCL], type_only: true}
  torch.distributed.group: {to: paddle_support.distributed.group, members: [WORLD], type_only: true}
  torch.distributed.GroupMember: {to: paddle_support.distributed.GroupMember, members: [WORLD, NON_GROUP_MEMBER], type_only: true}
  torch.distributed.ProcessGroup: {to: paddle_support.distributed.ProcessGroup, members: [rank, size], type_only: true}
  torch.distributed.Work: {to: paddle_support.distributed.Work, members: [wait, is_completed], type_only: true}

  # Collectives
  torch.distributed.ReduceOp: {to: paddle.distributed.ReduceOp, members: [SUM, AVG, MIN, MAX], type_only: true}
  torch.distributed.ReduceOp.PRODUCT: paddle.distributed.ReduceOp.PROD
  torch.distributed.all_reduce: paddle_support.distributed.all_reduce
  torch.distributed.reduce: paddle_support.distributed.reduce
  torch.distributed.broadcast: paddle_support.distributed.broadcast
  torch.distributed.all_gather: paddle_support.distributed.all_gather
  torch.distributed.all_gather_into_tensor: paddle_support.distributed.all_gather_into_tensor
  torch.distributed.all_gather_single: paddle_support.distributed.all_gather_into_tensor
  torch.distributed.gather: paddle_support.distributed.gather
  torch.distributed.scatter: paddle_support.distributed.scatter
  torch.distributed.reduce_scatter: paddle_support.distributed.reduce_scatter
  torch.distributed.reduce_scatter_tensor: paddle_support.distributed.reduce_scatter_tensor
  torch.distributed.reduce_scatter_single: paddle_support.distributed.reduce_scatter_tensor
  torch.distributed.all_to_all: paddle_support.distributed.all_to_all
  torch.distributed.all_to_all_single: paddle_support.distributed.all_to_all_single
  torch.distributed.barrier:
    to: paddle_support.distributed.barrier
    args: group=None, async_op=False, device_ids=None, timeout=None
    drop: [device_ids, timeout]
  torch.distributed.send: paddle_support.distributed.send
  torch.distributed.isend: paddle_support.distributed.isend
  torch.distributed.recv: paddle_support.distributed.recv
  torch.distributed.irecv: paddle_support.distributed.irecv
  torch.distributed.P2POp: paddle_support.distributed.P2POp
  torch.distributed.batch_isend_irecv: paddle_support.distributed.batch_isend_irecv
  torch.distributed.all_gather_object: paddle_support.distributed.all_gather_object
  torch.distributed.gather_object: paddle_support.distributed.gather_object
  torch.distributed.scatter_object_list: paddle_support.distributed.scatter_object_list
  torch.distributed.broadcast_object_list:
    to: paddle_support.distributed.broadcast_object_list
    args: object_list, src=None, group=None, device=None, group_src=None
    to_args: object_list, src=None, group=None, *, group_src=None
    drop: [device]
  torch.distributed.send_object_list:
    to: paddle_support.distributed.send_object_list
    args: object_list, dst=None, group=None, device=None, group_dst=None, use_batch=False
    to_args: object_list, dst=None, group=None, *, group_dst=None
    drop: [device, use_batch]
  torch.distributed.recv_object_list:
    to: paddle_support.distributed.recv_object_list
    args: object_list, src=None, group=None, device=None, group_src=None, use_batch=False
    to_args: object_list, src=None, group=None, *, group_src=None
    drop: [device, use_batch]

  # RPC
  torch.distributed.rpc.init_rpc:
    to: paddle_support.rpc.init_rpc
    args: name, backend=None, rank=-1, world_size=None, rpc_backend_options=None
    drop: [backend, rpc_backend_options]
    unless: [init_method, rpc_timeout]
    as_value: paddle_support.rpc.init_rpc_with_options
  torch.distributed.rpc.BackendType: {to: paddle_support.rpc.BackendType, members: [TENSORPIPE], type_only: true}
  torch.distributed.rpc.rpc_sync:
    to: paddle_support.rpc.rpc_sync
    args: to, func, args=None, kwargs=None, timeout=-1.0
    rename: {func: fn}
    as_value: paddle_support.rpc.rpc_sync_adapter
  torch.distributed.rpc.rpc_async:
    to: paddle_support.rpc.rpc_async
    args: to, func, args=None, kwargs=None, timeout=-1.0
    rename: {func: fn}
    as_value: paddle_support.rpc.rpc_async_adapter
  torch.distributed.rpc.get_worker_info:
    to: paddle_support.rpc.get_worker_info
    args: worker_name=None
    rename: {worker_name: name}
    as_value: paddle_support.rpc.get_worker_info_adapter
  torch.distributed.rpc.shutdown:
    to: paddle_support.rpc.shutdown
    args: graceful=True, timeout=0
    drop: [timeout]
    refuse: {graceful: Paddle always waits for the other workers}
  torch.distributed.rpc.WorkerInfo: paddle_support.rpc.WorkerInfo
  torch.distributed.rpc.is_available: paddle_support.rpc.is_available
  torch.distributed.rpc.functions.async_execution: paddle_support.rpc.async_execution
  torch.distributed.rpc.TensorPipeRpcBackendOptions:
    to: paddle_support.rpc.TensorPipeRpcBackendOptions
    pure: true
    note: Only `init_method` and `rpc_timeout` have an effect.
  torch.futures.Future: paddle_support.futures.Future
  torch.futures.wait_all: paddle_support.futures.wait_all
  torch.futures.collect_all: paddle_support.futures.collect_all
  torch.distributed.rpc.remote: &no_references
    unsupported: Paddle has no remote references. Keep the value in a dict on its owner, and pass the key.
  torch.distributed.rpc.RRef: *no_references
  torch.distributed.rpc.PyRRef: *no_references
  torch.distributed.nn.RemoteModule: *no_references
  torch.distributed.autograd.*: &no_autograd
    unsupported: Paddle's gradients do not cross RPC calls.
  torch.distributed.optim.DistributedOptimizer: *no_autograd

  # Device meshes and DTensor
  torch.distributed.device_mesh.init_device_mesh:
    to: paddle_support.dtensor.init_device_mesh
    args: device_type, mesh_shape, *, mesh_dim_names=None, backend_override=None
    drop: [backend_override]
  torch.distributed.device_mesh.DeviceMesh:
    to: paddle_support.dtensor.DeviceMesh
    args: device_type, mesh=..., *, mesh_dim_names=None, backend_override=None, _init_backend=True, _rank=None, _layout=None, _rank_map=None, _root_mesh=None
    drop: [backend_override, _init_backend]
    refuse: {_rank: &private "it is private to PyTorch", _layout: *private, _rank_map: *private, _root_mesh: *private}
    members: []
  torch.distributed.tensor.distribute_tensor:
    to: paddle_support.dtensor.distribute_tensor
    note: A broadcast, then Paddle's `shard_tensor`.
  torch.distributed.tensor.DTensor:
    to: paddle_support.dtensor.DTensor
    members: [to_local, full_tensor, redistribute]
    type_only: true
    note: "`redistribute` is Paddle's `reshard`."
  torch.distributed.tensor.DTensor.from_local:
    to: paddle_support.dtensor.DTensor.from_local
    args: local_tensor, device_mesh=None, placements=None, *, run_check=False, shape=None, stride=None, grad_placements=None
    drop: [stride]
    refuse:
      run_check: Paddle does not compare the ranks' pieces
      shape: Paddle takes equal pieces alone
      grad_placements: Paddle chooses the gradient's layout
  torch.distributed.tensor.Placement: {to: paddle.distributed.Placement, type_only: true}
  torch.distributed.tensor.Shard: paddle.distributed.Shard
  torch.distributed.tensor.Replicate: paddle.distributed.Replicate
  torch.distributed.tensor.Partial:
    to: paddle.distributed.Partial
    args: reduce_op='sum'
    refuse: {reduce_op: Paddle's reshard takes every partial value for a sum}
  torch.distributed.tensor.parallel.*:
    unsupported: Place each weight with paddle.distributed.shard_layer.
  torch.distributed.checkpoint.*:
    unsupported: Use paddle.distributed.save_state_dict and load_state_dict, whose files differ.
  torch.distributed.fsdp.*:
    unsupported: Use paddle.distributed.sharding.group_sharded_parallel.

  # Starting ranks
  torch.multiprocessing.spawn:
    to: paddle_support.launch.spawn
    args: fn, args=(), nprocs=1, join=True, daemon=False, start_method='spawn'
    to_args: fn, args=..., nprocs=1, *, daemon=False, start_method='spawn'
    refuse: {join: it always waits for the processes}
  torch.multiprocessing.Process: multiprocessing.Process
  torch.multiprocessing.get_context: multiprocessing.get_context
  torch.multiprocessing.set_start_method: multiprocessing.set_start_method

  # Tensors
  torch.Tensor: {to: paddle.Tensor, members: [], type_only: true}
  torch.is_tensor: {to: paddle.is_tensor, args: "obj, /"}
  torch.bool: paddle.bool
  torch.uint8: paddle.uint8
  torch.int8: paddle.int8
  torch.int16: paddle.int16
  torch.short: paddle.int16
  torch.int32: paddle.int32
  torch.int: paddle.int32
  torch.int64: paddle.int64
  torch.long: paddle.int64
  torch.float16: paddle.float16
  torch.half: paddle.float16
  torch.bfloat16: paddle.bfloat16
  torch.float32: paddle.float32
  torch.float: paddle.float32
  torch.float64: paddle.float64
  torch.double: paddle.float64
  torch.complex64: paddle.complex64
  torch.complex128: paddle.complex128
  torch.device: {to: paddle_support.device, pure: true}
  torch.cuda.is_available: {to: paddle_support.cuda_is_available, pure: true}
  torch.manual_seed: {to: paddle.seed, note: Paddle draws other numbers from a seed.}
  torch.no_grad: {to: paddle.no_grad, args: ""}
  torch.autograd.grad:
    to: paddle_support.grad
    args: outputs, inputs, grad_outputs=None, retain_graph=None, create_graph=False, only_inputs=True, allow_unused=None, is_grads_batched=False, materialize_grads=False
    refuse: {is_grads_batched: call it once for each gradient, materialize_grads: replace each None by zeros}
  torch.tensor: {to: paddle_support.tensor, args: "data, *, dtype=None, device=None, requires_grad=False"}
  torch.as_tensor: {to: paddle_support.as_tensor, args: "data, dtype=None, device=None"}
  torch.from_numpy: {to: paddle_support.from_numpy, args: "ndarray, /"}
  torch.zeros: {to: paddle_support.zeros, args: &sized "*sizes, size=None, dtype=None, device=None, requires_grad=False"}
  torch.ones: {to: paddle_support.ones, args: *sized}
  torch.empty: {to: paddle_support.empty, args: *sized}
  torch.rand: {to: paddle_support.rand, args: *sized}
  torch.randn: {to: paddle_support.randn, args: *sized}
  torch.zeros_like: {to: paddle_support.zeros_like, args: &like "input, *, dtype=None, device=None, requires_grad=False"}
  torch.ones_like: {to: paddle_support.ones_like, args: *like}
  torch.empty_like: {to: paddle_support.empty_like, args: *like}
  torch.rand_like: {to: paddle_support.rand_like, args: *like}
  torch.randn_like: {to: paddle_support.randn_like, args: *like}
  torch.full: {to: paddle_support.full, args: "size, fill_value, *, dtype=None, device=None, requires_grad=False"}
  torch.full_like: {to: paddle_support.full_like, args: "input, fill_value, *, dtype=None, device=None, requires_grad=False"}
  torch.arange: {to: paddle_support.arange, args: "start=0, end=None, step=1, *, dtype=None, device=None, requires_grad=False"}
  torch.linspace: {to: paddle_support.linspace, args: "start, end, steps, *, dtype=None, device=None, requires_grad=False"}
  torch.eye: {to: paddle_support.eye, args: "n, m=None, *, dtype=None, device=None, requires_grad=False"}
  torch.randint: {to: paddle_support.randint, args: "low=0, high=None, size=None, *, dtype=None, device=None"}
  torch.randperm: {to: paddle_support.randperm, args: "n, *, dtype=None, device=None"}
  torch.cat: {to: paddle_support.cat, args: &joined "tensors, dim=0"}
  torch.concat: {to: paddle_support.cat, args: *joined}
  torch.stack: {to: paddle_support.stack, args: *joined}
  torch.add: {to: paddle_support.add, args: &scaled "input, other, *, alpha=1"}
  torch.sub: {to: paddle_support.sub, args: *scaled}
  torch.mul: {to: paddle_support.mul, args: &two "input, other"}
  torch.div: {to: paddle_support.div, args: "input, other, *, rounding_mode=None"}
  torch.pow: {to: paddle_support.pow, args: "input, exponent"}
  torch.where: {to: paddle_support.where, args: "condition, input, other"}
  torch.equal: {to: paddle_support.equal, args: *two}
  torch.allclose: {to: paddle_support.allclose, args: "input, other, rtol=1e-05, atol=1e-08, equal_nan=False"}
  torch.sum: {to: paddle_support.sum, args: &reduced "input, dim=None, keepdim=False, *, dtype=None"}
  torch.mean: {to: paddle_support.mean, args: *reduced}
  torch.max: {to: paddle_support.max, args: &extreme "input, dim=None, keepdim=False"}
  torch.min: {to: paddle_support.min, args: *extreme}
  torch.chunk: {to: paddle_support.chunk, args: "input, chunks, dim=0"}
  torch.split: paddle_support.split
  torch.matmul: {to: paddle.matmul, args: "input, other, /"}
  torch.mm: {to: paddle.matmul, args: "input, mat2, /"}
  torch.dot: {to: paddle.dot, args: "input, tensor, /"}
  torch.abs: {to: paddle.abs, args: &one "input, /"}
  torch.sqrt: {to: paddle.sqrt, args: *one}
  torch.exp: {to: paddle.exp, args: *one}
  torch.log: {to: paddle.log, args: *one}
  torch.sin: {to: paddle.sin, args: *one}
  torch.cos: {to: paddle.cos, args: *one}
  torch.tanh: {to: paddle.tanh, args: *one}
  torch.isnan: {to: paddle.isnan, args: *one}
  torch.isfinite: {to: paddle.isfinite, args: *one}
  torch.relu: paddle.nn.functional.relu
  torch.sigmoid: {to: paddle.nn.functional.sigmoid, args: *one}

  # Models
  torch.nn.parallel.DistributedDataParallel:
    unsupported: Convert the model, and wrap it in paddle.DataParallel, which has no .module.
  torch.utils.data.DistributedSampler: &sampler
    unsupported: paddle.io.DistributedBatchSampler yields lists of indices, so the loader must change too.
  torch.utils.data.distributed.DistributedSampler: *sampler
  torch.nn.*: &model
    unsupported: Layers, optimizers and data loading are outside this table.
  torch.optim.*: *model
  torch.utils.data.*: *model

# Tensor methods are known by name alone. Those not listed give PyTorch's values, on Paddle's own or through
# paddle_support, and `make test-paddle` compares each of them.
methods:
  sort: {when: result, unsupported: "If this is a tensor, Paddle's returns the values alone. Use argsort for the indices."}
  ? absolute absolute_ addbmm addbmm_ addcdiv addcdiv_ addcmul addcmul_ addmv addmv_ addr addr_ adjoint aminmax apply_
    arccos arccos_ arccosh arccosh_ arcsin arcsin_ arcsinh arcsinh_ arctan arctan2 arctan2_ arctan_ arctanh arctanh_
    argwhere as_strided_ as_strided_scatter as_subclass atan2_ baddbmm baddbmm_ bernoulli bernoulli_
    bitwise_left_shift bitwise_left_shift_ bitwise_right_shift bitwise_right_shift_ ccol_indices cdouble cfloat chalf
    cholesky_inverse clamp_max clamp_max_ clamp_min clamp_min_ col_indices conj_physical conj_physical_ const_data_ptr
    copysign copysign_ crow_indices deg2rad_ dense_dim dequantize det dim_order dsplit eq_ erfc erfc_ exp2 exp2_ fix
    fix_ fliplr flipud float_power float_power_ fmod fmod_ ge_ geqrf ger get_device greater greater_ gt_ hardshrink
    hash_tensor heaviside_ histc hsplit igamma igamma_ igammac igammac_ index_copy index_copy_ index_reduce
    index_reduce_ int_repr ipu is_coalesced is_conj is_distributed is_inference is_neg is_nonzero is_pinned
    is_same_size is_set_to is_shared is_signed isneginf isposinf isreal le_ less less_ log_normal_ log_softmax
    logaddexp2 logdet lt_ lu_solve map2_ map_ masked_scatter masked_scatter_ matrix_exp module_load movedim msort mtia
    mvlgamma mvlgamma_ narrow_copy ne_ negative negative_ new new_empty_strided new_full nextafter_ nonzero_static
    orgqr ormqr pinverse positive prelu put_ q_per_channel_axis q_per_channel_scales q_per_channel_zero_points q_scale
    q_zero_point qscheme rad2deg_ random_ ravel record_stream register_post_accumulate_grad_hook reinforce resize
    resize_ resize_as resize_as_ resize_as_sparse_ resolve_conj resolve_neg retain_grad row_indices scatter_add
    scatter_add_ scatter_reduce scatter_reduce_ select set_ sgn_ share_memory_ sign_ signbit sinc sinc_ slice_inverse
    slice_scatter slogdet smm sparse_dim sparse_mask sparse_resize_ sparse_resize_and_clear_ split_with_sizes square_
    sspaddmm storage storage_offset storage_type stride sum_to_size svd swapaxes swapaxes_ swapdims swapdims_ symeig
    take_along_dim tensor_split to_mkldnn to_padded_tensor to_sparse to_sparse_bsc to_sparse_bsr to_sparse_csc
    triangular_solve true_divide true_divide_ unsafe_chunk unsafe_split unsafe_split_with_sizes untyped_storage vdot
    xlogy xlogy_ xpu
  : when: called
    unsupported: If this is a tensor, Paddle 2.6 or 3.3 has no such method.
  ? acosh addmm addmm_ angle as_strided asinh atan2 atanh bincount bitwise_and bitwise_and_ bitwise_or bitwise_or_
    bitwise_xor bitwise_xor_ bmm broadcast_to cauchy_ cholesky_solve coalesce conj corrcoef count_nonzero cov cummax
    cummin cumsum_ deg2rad diag_embed diagflat diagonal_scatter diff digamma digamma_ dist eig erfinv erfinv_ expand
    exponential_ fill_diagonal_ fmax fmin frexp gcd gcd_ geometric_ greater_equal greater_equal_ heaviside histogram
    hypot hypot_ i0 index_add index_add_ index_fill index_fill_ index_put index_put_ isclose istft kron lcm lcm_
    less_equal less_equal_ lgamma logaddexp logcumsumexp logical_and_ logical_not_ logical_or_ logical_xor_ logit
    logit_ logsumexp lstsq matrix_power median mode multinomial nan_to_num nan_to_num_ nanmean nanmedian nanquantile
    nansum nextafter not_equal not_equal_ polygamma polygamma_ quantile rad2deg renorm renorm_ repeat_interleave round
    round_ scatter scatter_ select_scatter sgn solve squeeze_ stft tile to_dense to_sparse_coo to_sparse_csr
    transpose_ type unflatten unique unique_consecutive unsqueeze_ vsplit where
  : when: called
    unsupported: If this is a tensor, Paddle's method may differ in its arguments or its result.
  ? grad_dtype grad_fn is_cpu is_ipu is_maia is_meta is_mkldnn is_mps is_mtia is_nested is_quantized is_sparse
    is_sparse_csr is_vulkan is_xla is_xpu mH mT output_nr retains_grad
  : unsupported: If this is a tensor, Paddle lacks this attribute, or gives it another meaning.
