"""Converted code beside code that was not converted: a trainer that starts the job, FSDP and `torch.compile`."""

import copy

import pytest
import torch
import torch.distributed as dist

import oarlock as ol
from oarlock import compat
from tests.comm.jobs import succeed_by_hand


def cross(rank, library, new_group):
    """Two groups of the same ranks, which each rank calls in another order."""
    jobs = [(torch.ones(1), new_group()), (torch.full((1,), 2.0), new_group())]
    for work in [library.all_reduce(x, group=group, async_op=True) for x, group in jobs[:: 1 if rank else -1]]:
        work.wait()
    assert [x.item() for x, _ in jobs] == [2, 4]


def test_a_job_that_another_library_began_keeps_its_groups_apart_and_its_calls_paired():
    def run(rank):
        dist.init_process_group("gloo")
        for library in (compat, ol):
            cross(rank, library, dist.new_group)
            cross(rank, library, compat.new_group)
        assert compat.get_backend(compat.new_group()) == "gloo"
        x, either = torch.ones(2, 2), (compat, dist)[rank]
        either.barrier()
        either.all_reduce(x)
        assert x.tolist() == [[2, 2], [2, 2]]

    succeed_by_hand(2, run, GLOO_SOCKET_IFNAME="lo")


def test_another_librarys_gloo_group_stays_on_gloo():
    def run(rank):
        compat.init_process_group("gloo")
        x, group = torch.ones(1), dist.new_group(backend="gloo")
        with ol.record() as log:
            (compat, dist)[rank].all_reduce(x, group=group)
            compat.all_reduce(x, compat.ReduceOp.SUM, compat.new_group())
        assert x.item() == 4
        assert [call.op for call in log.collectives] == ["all_reduce"]

    succeed_by_hand(2, run, GLOO_SOCKET_IFNAME="lo")


@pytest.mark.slow
def test_torch_compile_traces_a_collective_and_runs_a_dtensor_eagerly():
    def run(rank):
        def summed(x):
            y = x * 3
            compat.all_reduce(y)
            return y

        mesh = compat.init_device_mesh("cpu", (2,))
        assert torch.compile(summed, backend="eager", fullgraph=True)(torch.ones(1) + rank).item() == 9
        doubled = torch.compile(lambda x: x * 2, backend="eager")(compat.ones(2, device_mesh=mesh))
        assert doubled.full_tensor().tolist() == [2, 2]

    succeed_by_hand(2, run, GLOO_SOCKET_IFNAME="lo")


@pytest.mark.slow
def test_compiled_code_falls_back_on_the_backend_without_tracing_it():
    def run(rank):
        def step(x):
            model(x).sum().backward()
            compat.barrier()
            pieces = [torch.empty(1, 2), torch.empty(1, 2)]
            compat.all_gather(pieces, x, async_op=True).wait()
            compat.broadcast(x, 1)
            return torch.cat([*pieces, x]).tolist()

        compat.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
        compiled = torch.compile(step, backend="aot_eager")
        for _ in range(3):
            assert compiled(torch.ones(1, 2) + rank) == [[1, 1], [2, 2], [2, 2]]
        assert model.module.weight.grad.tolist() == [[4.5, 4.5]]

    succeed_by_hand(2, run, GLOO_SOCKET_IFNAME="lo")


def test_a_checkpoint_holds_the_sharded_tensors_of_the_older_fsdp(tmp_path):
    def run(rank):
        from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType

        def layer(seed):
            torch.manual_seed(seed)
            return torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.Linear(3, 1))  # uneven, and an empty shard

        def sharded(seed):
            model = FullyShardedDataParallel(layer(seed), device_id=torch.device("cpu"))
            model.set_state_dict_type(model, StateDictType.SHARDED_STATE_DICT)
            return model

        compat.init_process_group("gloo")
        compat.checkpoint.save({"model": sharded(0).state_dict()}, checkpoint_id=tmp_path)
        for model in (layer(1), sharded(1)):
            compat.checkpoint.load({"model": model}, checkpoint_id=tmp_path)
            assert torch.equal(model(torch.eye(2)), layer(0)(torch.eye(2)))

    succeed_by_hand(2, run, GLOO_SOCKET_IFNAME="lo")


def test_the_module_handed_to_another_file_has_the_names_that_stay_pytorchs():
    assert compat.Backend is dist.Backend and compat.is_nccl_available is dist.is_nccl_available
    assert issubclass(dist.DeviceMesh, compat.DeviceMesh) and not issubclass(int, compat.DeviceMesh)
    assert not hasattr(compat, "rpc") and not hasattr(compat, "nonsense")


def test_ddp_averages_in_an_autograd_context_however_it_was_made():
    def run(rank):
        compat.init_process_group("gloo")
        early = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        from oarlock import rpc

        rpc.init_rpc(f"worker{rank}")
        for model in (early, copy.deepcopy(early)):
            with rpc.autograd.context() as context_id:
                rpc.autograd.backward(context_id, [model(torch.ones(1) + rank).sum()])
                assert rpc.autograd.get_gradients(context_id)[model.module.weight].item() == 1.5
        rpc.shutdown()

    succeed_by_hand(2, run, GLOO_SOCKET_IFNAME="lo")


def test_a_checkpoint_holds_tables_that_are_sharded_as_torchrec_does(tmp_path):
    def run(rank):
        from torch.distributed._shard import sharded_tensor
        from torch.distributed._shard.sharding_spec import EnumerableShardingSpec, ShardMetadata

        full = torch.arange(24.0).view(4, 6)
        plans = [
            [(1, (0, 0), (4, 6))],
            [(1, (0, 0), (1, 6)), (0, (1, 0), (3, 6))],
            [(0, (0, 0), (4, 1)), (1, (0, 1), (4, 2)), (0, (0, 3), (4, 3))],
        ]

        def table(plan):
            shards = [ShardMetadata(list(at), list(size), f"rank:{owner}/cpu") for owner, at, size in plan]
            return sharded_tensor.zeros(EnumerableShardingSpec(shards), 4, 6)

        def pairs(table):
            for shard in table.local_shards():
                (row, column), (rows, columns) = shard.metadata.shard_offsets, shard.metadata.shard_sizes
                yield shard.tensor, full[row : row + rows, column : column + columns]

        compat.init_process_group("gloo")
        saved = [table(plan) for plan in plans]
        for own, expected in (pair for each in saved for pair in pairs(each)):
            own.copy_(expected)
        compat.checkpoint.save({"tables": saved} | ({"owned": saved[0]} if rank else {}), checkpoint_id=tmp_path)
        state = {"tables": [table(plan) for plan in plans[1:] + plans[:1]], "owned": torch.zeros(4, 6)}
        compat.checkpoint.load(state, checkpoint_id=tmp_path)
        assert all(torch.equal(*pair) for each in state["tables"] for pair in pairs(each))
        assert torch.equal(state["owned"], full)

    succeed_by_hand(2, run, GLOO_SOCKET_IFNAME="lo")


def test_a_total_of_global_values_cannot_be_summed_over_the_ranks_again():
    def run(rank):
        dist.init_process_group("gloo")
        weight = torch.ones(4, requires_grad=True)
        rows = ol.shard_tensor(torch.arange(4.0), ol.init_mesh(x=2), [ol.Shard(0)])
        total, counts, loss = torch.zeros(()), torch.zeros(2), weight.sum()
        for _ in range(2):
            total.add_(rows.sum())
            counts[1] += rows.sum()
            loss += (rows * weight).sum()
        loss.backward()
        assert (total.item(), counts.tolist(), loss.item()) == (12, [0, 12], 16)
        assert weight.grad.tolist() == [1, 3, 5, 7]
        for value in (total, counts, total.clone() + 1):
            with pytest.raises(ol.UnsupportedError, match="sync_on_compute=False"):
                dist.all_gather([torch.empty(value.shape) for _ in range(2)], value)

    succeed_by_hand(2, run, GLOO_SOCKET_IFNAME="lo")
