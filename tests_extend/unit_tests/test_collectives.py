import os
import time

import pytest
import torch
from megatron.core import tensor_parallel as megatron

from mindspeed_tp.backends.npu.distributed import UNREDUCIBLE, all_reduce_unreducible
from mindspeed_tp.collectives import functions, sequence_length, shared_memory
from mindspeed_tp.collectives.strategies import STRATEGIES, strategy_for
from mindspeed_tp.collectives.transfers import all_to_all_never_empty
from mindspeed_tp.layout import Split
from mindspeed_tp.local_ranks import shared_gpu
from tests_extend.commons import initialize_model_parallel, use_parallel
from tests_extend.harness.counting import CollectiveCounter
from tests_extend.unit_tests.common import DistributedTest

SIZES = [(3, 3, 3, 3), (3, 3, 3, 1), (3, 2, 2, 2), (1, 0, 0, 0), (0, 5, 0, 2)]


def integers(*shape):
    """The same on all ranks; their sums are exact."""
    return torch.randint(-99, 99, shape).float().cuda()


def check(operation, given, expected, gradient, expected_gradient):
    given = given.clone().requires_grad_()
    result = operation(given)
    assert torch.equal(result, expected)
    result.mul_(1).backward(gradient)  # users modify results in place
    assert torch.equal(given.grad, expected_gradient)


def check_all(split, dim, group, scatter, gather, summing_gather, reduce_scatter):
    rank = group.rank()
    shape = (split.total, 2, 5) if dim == 0 else (5, 2, split.total)
    whole, other, terms = integers(*shape), integers(*shape), integers(group.size(), *shape)

    def mine(tensor):
        return tensor.narrow(dim, split.starts[rank], split.sizes[rank])

    check(scatter, whole, mine(whole), mine(other), other)
    check(gather, mine(whole), whole, other, mine(other))
    check(summing_gather, mine(whole), whole, terms[rank], mine(terms.sum(0)))
    check(reduce_scatter, terms[rank], mine(terms.sum(0)), mine(other), other)


class TestCollectives(DistributedTest):
    world_size = 4

    @pytest.mark.parametrize("dim", [0, -1])
    @pytest.mark.parametrize("strategy", STRATEGIES)
    def test_values_and_gradients(self, strategy, dim):
        os.environ["MINDSPEED_TP_COLLECTIVES"] = strategy
        group = use_parallel()
        for split in map(Split, SIZES):
            check_all(
                split,
                dim,
                group,
                lambda x, split=split: functions.scatter(x, split, group, dim),
                lambda x, split=split: functions.gather(x, split, group, dim),
                lambda x, split=split: functions.gather(x, split, group, dim, sum_gradients=True),
                lambda x, split=split: functions.reduce_scatter(x, split, group, dim),
            )

    @pytest.mark.parametrize("strategy", STRATEGIES)
    def test_reduce_scatter_is_never_an_all_reduce(self, strategy):
        os.environ["MINDSPEED_TP_COLLECTIVES"] = strategy
        group = use_parallel()
        whole, split = integers(10, 2).cpu(), Split((3, 3, 3, 1))
        for _ in range(3):  # shared buffers are set up on first use
            with CollectiveCounter() as counter:
                functions.reduce_scatter(
                    whole if "shared" in strategy else whole.cuda(), split, group
                )
        assert counter.take() == {"reduce_scatter" if strategy == "padded" else "all_to_all": 1}

    def test_an_all_to_all_that_never_has_an_empty_buffer(self):
        group = use_parallel()
        rank = group.rank()
        counts = [[0, 0, 0, 0], [2, 0, 0, 1], [0, 0, 0, 0], [1, 0, 3, 2]]  # from rank, to rank
        rows = integers(4, 4, 3, 5)
        outgoing = torch.cat([rows[rank, peer, :n] for peer, n in enumerate(counts[rank])])
        source = [each[rank] for each in counts]
        arrived = all_to_all_never_empty(outgoing, counts[rank], source, group).wait()
        assert torch.equal(arrived, torch.cat([rows[p, rank, :n] for p, n in enumerate(source)]))

    @pytest.mark.parametrize(
        ("dtype", "op"),
        [
            *((torch.float64, op) for op in ("SUM", "MIN", "MAX", "PRODUCT")),
            *((dtype, op) for dtype in UNREDUCIBLE[1:] for op in ("SUM", "MIN", "MAX")),
        ],
    )
    def test_reductions_that_hccl_lacks_equal_gloos(self, dtype, op):
        group, op = use_parallel(), getattr(torch.distributed.ReduceOp, op)
        values = torch.randint(2 if dtype == torch.bool else 200, (4, 3, 7))[group.rank()]
        expected = (values.double() + 2**-30 * dtype.is_floating_point).to(dtype)
        ours = expected.clone().cuda()
        all_reduce_unreducible(ours, op, group)
        torch.distributed.all_reduce(expected, op, torch.distributed.new_group(backend="gloo"))
        torch.testing.assert_close(ours.cpu(), expected.double().to(dtype), rtol=1e-15, atol=0)

    def test_hccls_own_calls_are_refused_elsewhere(self):
        os.environ["MINDSPEED_TP_COLLECTIVES"] = "hccl_uneven"
        with pytest.raises(ValueError, match="needs NPUs"):
            functions.reduce_scatter(torch.ones(5), Split((2, 1, 1, 1)), use_parallel())

    def test_transfers_staged_for_a_shared_gpu(self):
        rank, arrived = torch.distributed.get_rank(), torch.zeros(2).cuda()
        group = torch.distributed.new_group(backend="gloo")
        send = shared_gpu.sending_through_the_host(torch.distributed.isend)
        receive = shared_gpu.receiving_through_the_host(torch.distributed.irecv)
        for work in (
            send(arrived + rank, (rank + 1) % 4, group),
            receive(arrived, (rank - 1) % 4, group),
        ):
            work.wait()
        assert arrived.tolist() == [(rank - 1) % 4] * 2

    def test_a_slow_reader_is_not_overtaken(self):
        group, strategy = torch.distributed.new_group(backend="gloo"), STRATEGIES["shared_memory"]
        for number in range(24):
            split = Split.of_sequence(5 + number % 7, 4)
            local = torch.full((split.sizes[group.rank()], 3), number)
            gathering = strategy.peek(local, split, group)
            summing = strategy.reduce_scatter(torch.full((split.total, 3), -number), split, group)
            gathered = gathering.wait()
            time.sleep(0.01 * (number % 4 == group.rank()))
            assert gathered.eq(number).all()
            assert summing.wait().eq(-4 * number).all()

    @pytest.mark.parametrize("cut_off", [0, 2])
    def test_ranks_that_share_no_memory_fall_back(self, cut_off, tmp_path):
        group, split = torch.distributed.new_group(backend="gloo"), Split((2, 2, 2, 1))
        whole = torch.arange(7.0)
        with pytest.MonkeyPatch.context() as patch:
            if group.rank() == cut_off:
                patch.setattr(shared_memory, "PROCESSES", tmp_path)
            local = functions.reduce_scatter(whole, split, group)
            assert torch.equal(functions.gather(local, split, group), 4 * whole)
        assert not shared_memory.pool_of(group).has_free(1)

    @pytest.mark.parametrize("buffers_exist", [False, True])
    @pytest.mark.parametrize(
        ("sizes", "row"),
        [((3, 3, 3, 2), 2), ((300, 300, 300, 299), 2), ((3, 3, 3, 1), 3), ((1, 3, 3, 3), 2)],
        ids=["length", "a length that outgrows the buffer", "batch", "cut"],
    )
    def test_ranks_that_disagree_over_shared_memory(self, sizes, row, buffers_exist):
        for collective in (functions.gather, functions.reduce_scatter):
            group = torch.distributed.new_group(backend="gloo")
            for _ in range(3 * buffers_exist):
                functions.reduce_scatter(torch.ones(20, 3), Split((5,) * 4), group)
            split, width = (Split(sizes), row) if group.rank() == 2 else (Split((3, 3, 3, 1)), 2)
            rows = split.sizes[group.rank()] if collective is functions.gather else split.total
            with pytest.raises(ValueError, match=rf"disagree .* \[10, 10, {sum(sizes)}, 10\] rows"):
                collective(torch.ones(rows, width), split, group)

    def test_gloo_gets_its_own_strategy(self):
        group = torch.distributed.new_group(backend="gloo")
        assert strategy_for(group, torch.zeros(1)) is STRATEGIES["shared_memory"]

    def test_wrong_size_is_an_error(self):
        with pytest.raises(ValueError, match=r"size 10 .* \(3, 3, 3, 1\).* \(9, 2\)"):
            functions.scatter(integers(9, 2), Split((3, 3, 3, 1)), use_parallel())


@pytest.mark.parity
class TestMegatronMappings(DistributedTest):
    world_size = 4

    @pytest.mark.parametrize("length", [10, 9, 1])
    def test_sequence(self, length):
        check_all(
            Split.of_sequence(length, 4),
            0,
            use_parallel(),
            megatron.scatter_to_sequence_parallel_region,
            lambda x: megatron.gather_from_sequence_parallel_region(x, False),
            megatron.gather_from_sequence_parallel_region,
            megatron.reduce_scatter_to_sequence_parallel_region,
        )

    def test_last_dimension(self):
        check_all(
            Split.balanced(10, 4),
            -1,
            use_parallel(),
            megatron.scatter_to_tensor_model_parallel_region,
            megatron.gather_from_tensor_model_parallel_region,
            megatron.all_gather_last_dim_from_tensor_parallel_region,
            megatron.reduce_scatter_last_dim_to_tensor_parallel_region,
        )

    def test_sizes_are_exchanged_only_where_they_may_differ(self):
        initialize_model_parallel(4)
        os.environ["MINDSPEED_TP_COLLECTIVES"] = "padded"
        with CollectiveCounter() as counter:
            megatron.gather_from_sequence_parallel_region(integers(3, 2))
            megatron.gather_from_tensor_model_parallel_region(integers(3, 2))
            assert counter.take() == {"gather": 2}
            with sequence_length(10):
                local = megatron.scatter_to_sequence_parallel_region(integers(10, 2))
                megatron.gather_from_sequence_parallel_region(local)
            assert "all_reduce" not in counter.take()

    def test_rows_that_contradict_the_record(self):
        use_parallel()
        with sequence_length(10), pytest.raises(ValueError, match=r"10 tokens .* has 7 rows"):
            megatron.gather_from_sequence_parallel_region(integers(7, 2))
