# Every operator that oarlock adds to torch. docs/registry.md explains the fields and is generated from this file.
version: 1
ops:
  - op: broadcast
    doc: The value that `x` has on rank `src`.
    args: (Tensor x, int[] group, int src)
    returns: (Tensor out)
    effects: [communicates]
    infer: {out: {like: x}}
    backward: {op: reduce, args: {x: out_grad, dst: src}, gives: [x]}
    provider: oarlock.comm.operators
    legacy:
      - {name: c_broadcast, inputs: {x: X}, outputs: {out: Out}, attrs: {group: ring_id, src: root}}
      - {name: broadcast, inputs: {x: x}, outputs: {out: out}, attrs: {group: ring_id, src: root}}

  - op: broadcast_
    args: (Tensor x, int[] group, int src)
    inplace: {writes: x, of: broadcast}
    effects: [communicates]
    provider: oarlock.comm.operators

  - op: all_reduce
    doc: The elementwise `reduction` (sum, avg, max, min, prod, band, bor or bxor) of every rank's `x`.
    args: (Tensor x, int[] group, str reduction="sum")
    returns: (Tensor out)
    effects: [communicates]
    infer: {out: {like: x}}
    backward: {op: all_reduce, args: {x: out_grad}, gives: [x], only: {reduction: [sum, avg]}}
    provider: oarlock.comm.operators
    legacy:
      - {name: c_allreduce_sum, inputs: {x: X}, outputs: {out: Out}, attrs: {group: ring_id}, fixed: {reduction: sum}}
      - {name: c_allreduce_avg, inputs: {x: X}, outputs: {out: Out}, attrs: {group: ring_id}, fixed: {reduction: avg}}
      - {name: c_allreduce_max, inputs: {x: X}, outputs: {out: Out}, attrs: {group: ring_id}, fixed: {reduction: max}}
      - {name: c_allreduce_min, inputs: {x: X}, outputs: {out: Out}, attrs: {group: ring_id}, fixed: {reduction: min}}
      - {name: c_allreduce_prod, inputs: {x: X}, outputs: {out: Out}, attrs: {group: ring_id}, fixed: {reduction: prod}}
      - {name: all_reduce, inputs: {x: x}, outputs: {out: out}, attrs: {group: ring_id, reduction: reduce_type}}

  - op: all_reduce_
    args: (Tensor x, int[] group, str reduction="sum")
    inplace: {writes: x, of: all_reduce}
    effects: [communicates]
    provider: oarlock.comm.operators

  - op: reduce
    doc: The sum of every rank's `x` on rank `dst`, and zeros on the others.
    args: (Tensor x, int[] group, int dst)
    returns: (Tensor out)
    effects: [communicates]
    infer: {out: {like: x}}
    backward: {op: broadcast, args: {x: out_grad, src: dst}, gives: [x]}
    provider: oarlock.comm.operators

  - op: all_gather
    doc: Every rank's `x`, all of one shape, joined along `dim` in the group's order.
    args: (Tensor x, int[] group, int dim=0)
    returns: (Tensor out)
    effects: [communicates]
    infer: {out: {like: x, shape: joined}}
    backward: {op: reduce_scatter, args: {x: out_grad}, gives: [x]}
    provider: oarlock.comm.operators
    legacy:
      - {name: c_allgather, inputs: {x: X}, outputs: {out: Out}, attrs: {group: ring_id}}
      - {name: all_gather, inputs: {x: x}, outputs: {out: out}, attrs: {group: ring_id}}

  - op: reduce_scatter
    doc: This rank's piece of the sum of every rank's `x`, cut evenly along `dim`.
    args: (Tensor x, int[] group, int dim=0)
    returns: (Tensor out)
    effects: [communicates]
    infer: {out: {like: x, shape: divided}}
    backward: {op: all_gather, args: {x: out_grad}, gives: [x]}
    provider: oarlock.comm.operators
    legacy:
      - {name: c_reducescatter, inputs: {x: X}, outputs: {out: Out}, attrs: {group: ring_id}}
      - {name: reduce_scatter, inputs: {x: x}, outputs: {out: out}, attrs: {group: ring_id}}

  - op: all_to_all
    doc: Send `sent[i]` rows of `x` to the group's member i, and join the `received[i]` rows that come from it. Empty lists mean equal pieces.
    args: (Tensor x, int[] group, int[] sent=[], int[] received=[])
    returns: (Tensor out)
    effects: [communicates]
    infer: {out: {like: x, shape: exchanged}}
    backward: {op: all_to_all, args: {x: out_grad, sent: received, received: sent}, gives: [x]}
    provider: oarlock.comm.operators
    legacy:
      - {name: alltoall, inputs: {x: X}, outputs: {out: Out}, attrs: {group: ring_id}}
      - {name: all_to_all, inputs: {x: x}, outputs: {out: out}, attrs: {group: ring_id}}

  - op: sum_partial
    doc: The sum of every rank's `x`, where all ranks go on to compute one and the same loss.
    args: (Tensor x, int[] group)
    returns: (Tensor out)
    effects: [communicates]
    infer: {out: {like: x}}
    backward: {op: fan_out, args: {x: out_grad}, gives: [x]}
    provider: oarlock.comm.operators
    legacy:
      - {name: mp_allreduce_sum, inputs: {x: X}, outputs: {out: Out}, attrs: {group: ring_id}}

  - op: fan_out
    doc: A copy of a replicated `x` that each rank is about to use differently.
    args: (Tensor x, int[] group)
    returns: (Tensor out)
    infer: {out: {like: x}}
    backward: {op: sum_partial, args: {x: out_grad}, gives: [x]}
    provider: oarlock.comm.operators
    legacy:
      - {name: c_identity, inputs: {x: X}, outputs: {out: Out}, attrs: {group: ring_id}}

  - op: join_shards
    doc: As `all_gather`, where all ranks go on to compute one and the same loss.
    args: (Tensor x, int[] group, int dim=0)
    returns: (Tensor out)
    effects: [communicates]
    infer: {out: {like: x, shape: joined}}
    backward: {op: keep_shard, args: {x: out_grad}, gives: [x]}
    provider: oarlock.comm.operators
    legacy:
      - {name: c_concat, inputs: {x: X}, outputs: {out: Out}, attrs: {group: ring_id}, fixed: {dim: -1}}

  - op: keep_shard
    doc: This rank's piece of a replicated `x`, cut evenly along `dim`.
    args: (Tensor x, int[] group, int dim=0)
    returns: (Tensor out)
    infer: {out: {like: x, shape: divided}}
    backward: {op: join_shards, args: {x: out_grad}, gives: [x]}
    provider: oarlock.comm.operators
    legacy:
      - {name: c_split, inputs: {x: X}, outputs: {out: Out}, attrs: {group: ring_id}, fixed: {dim: -1}}

  - op: send
    doc: Hand `x` to rank `dst`, which calls `recv`.
    args: (Tensor x, int[] group, int dst, int tag=0)
    effects: [communicates]
    provider: oarlock.comm.operators
    legacy:
      - {name: send_v2, inputs: {x: X}, attrs: {group: ring_id, dst: peer}}

  - op: recv
    doc: The tensor that rank `src` sends. `x` gives only its shape and dtype.
    args: (Tensor x, int[] group, int src, int tag=0)
    returns: (Tensor out)
    effects: [communicates]
    infer: {out: {like: x}}
    provider: oarlock.comm.operators

  - op: recv_
    args: (Tensor x, int[] group, int src, int tag=0)
    inplace: {writes: x, of: recv}
    effects: [communicates]
    provider: oarlock.comm.operators

  - op: reduce_to
    doc: The `reduction` of every rank's `x` on rank `dst`. The others get their own `x`, as with `ol.reduce`.
    args: (Tensor x, int[] group, int dst, str reduction="sum")
    returns: (Tensor out)
    effects: [communicates]
    infer: {out: {like: x}}
    provider: oarlock.comm.operators

  - op: reduce_to_
    args: (Tensor x, int[] group, int dst, str reduction="sum")
    inplace: {writes: x, of: reduce_to}
    effects: [communicates]
    provider: oarlock.comm.operators

  - op: all_gather_list
    doc: Every rank's `x`, whose shapes may differ, in the shapes of `like`. Without `exact`, only sizes must match.
    args: (Tensor x, Tensor[] like, int[] group, bool exact=true)
    returns: (Tensor[] out)
    effects: [communicates]
    infer: {out: {like: like}}
    provider: oarlock.comm.operators

  - op: reduce_scatter_list
    doc: On the group's member i, the `reduction` of every rank's `xs[i]`, in the shape of `like`.
    args: (Tensor[] xs, Tensor like, int[] group, str reduction="sum", bool exact=true)
    returns: (Tensor out)
    effects: [communicates]
    infer: {out: {like: like}}
    provider: oarlock.comm.operators

  - op: all_to_all_list
    doc: Send `xs[i]` to the group's member i, and return what each member sends, in the shapes of `like`.
    args: (Tensor[] xs, Tensor[] like, int[] group, bool exact=true)
    returns: (Tensor[] out)
    effects: [communicates]
    infer: {out: {like: like}}
    provider: oarlock.comm.operators

  - op: gather
    doc: Every rank's `x` on rank `dst`, in the shapes of `like`, which is empty on the others.
    args: (Tensor x, Tensor[] like, int[] group, int dst)
    returns: (Tensor[] out)
    effects: [communicates]
    infer: {out: {like: like}}
    provider: oarlock.comm.operators

  - op: scatter
    doc: On the group's member i, the `xs[i]` of rank `src`, in the shape of `like`. On the others `xs` is empty.
    args: (Tensor[] xs, Tensor like, int[] group, int src)
    returns: (Tensor out)
    effects: [communicates]
    infer: {out: {like: like}}
    provider: oarlock.comm.operators

  - op: barrier
    doc: Wait until every rank of the group has arrived.
    args: (int[] group)
    effects: [communicates]
    provider: oarlock.comm.operators
    legacy:
      - {name: barrier, attrs: {group: ring_id}}

  - op: pull_sparse_v2
    doc: The rows of the sparse table `table_id` for each tensor of ids. `w` is a placeholder that is never read. See [sparse tables](sparse.md#paddles-operators).
    args: >-
      (Tensor[] ids, Tensor? w, int embedding_dim=11, int table_id=0, str accessor_class="", str ctrlabel_name="",
      int padding_id=0, bool scale_sparse_grad=true, str[] input_names=[], bool is_distributed=true)
    returns: (Tensor[] out)
    effects: [reads_table]
    infer: {out: {like: ids, append: embedding_dim, dtype: float32, lod: ids}}
    backward: {op: push_sparse_v2, always: true}
    provider: oarlock.sparse.operators
    legacy:
      - name: pull_sparse_v2
        inputs: {ids: Ids, w: W}
        outputs: {out: Out}
        attrs: &sparse_attrs
          embedding_dim: EmbeddingDim
          table_id: TableId
          accessor_class: AccessorClass
          ctrlabel_name: CtrLabelName
          padding_id: PaddingId
          scale_sparse_grad: ScaleSparseGrad
          input_names: InputNames
          is_distributed: is_distributed

  - op: push_sparse_v2
    doc: Update the table with the gradients of the rows that `pull_sparse_v2` gave.
    args: >-
      (Tensor[] ids, Tensor? w, Tensor[] out_grad, int embedding_dim=11, int table_id=0, str accessor_class="",
      str ctrlabel_name="", int padding_id=0, bool scale_sparse_grad=true, str[] input_names=[], bool is_distributed=true)
    effects: [writes_table]
    provider: oarlock.sparse.operators
    legacy:
      - {name: push_sparse_v2, inputs: {ids: Ids, w: W, out_grad: Out@GRAD}, attrs: *sparse_attrs}

  - op: pull_rows
    doc: What a traced `sparse.Embedding` calls. Ids in `padding`, at most one, give zeros; missing rows are made if `create`.
    args: (Tensor ids, Tensor? clicks, int width, int table_id, int[] padding, bool create, float scale, float share)
    returns: (Tensor out)
    effects: [reads_table]
    infer: {out: {like: ids, append: width, dtype: float32, lod: ids}}
    backward: {op: push_rows, always: true}
    provider: oarlock.sparse.operators

  - op: push_rows
    doc: Update the table with `scale` times the gradients. Each id counts as `share` of a show and of its click.
    args: >-
      (Tensor ids, Tensor? clicks, Tensor out_grad, int width, int table_id, int[] padding, bool create, float scale,
      float share)
    effects: [writes_table]
    provider: oarlock.sparse.operators

  - op: read_rows
    doc: What an exported `sparse.Embedding` calls. It reads the table that `binding` names, and makes no row.
    args: (Tensor ids, Tensor binding, int width, int[] padding)
    returns: (Tensor out)
    effects: [reads_table]
    infer: {out: {like: ids, append: width, dtype: float32, lod: ids}}
    provider: oarlock.sparse.operators

  - op: read_bags
    doc: What an exported `sparse.EmbeddingBag` calls. Each slot has flat ids and the start of each bag; `weights` has all slots' in a row.
    args: (Tensor[] ids, Tensor[] starts, Tensor? weights, Tensor binding, int width, int[] padding, bool mean)
    returns: (Tensor[] out)
    effects: [reads_table]
    infer: {out: {like: starts, append: width, dtype: float32}}
    provider: oarlock.sparse.operators

  - op: step_table
    doc: What a dense optimizer does to a table that it was given. Its `step` applies the waiting gradient, and its `zero_grad` drops it.
    args: (int table_id, bool apply)
    effects: [writes_table]
    provider: oarlock.sparse.operators
