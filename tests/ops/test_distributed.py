"""Tensor parallelism, on real gloo processes."""

import pytest
import torch
import torch.distributed as dist
from support import masked, random_bitmask
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

import maskops
from maskops import apply_token_bitmask_inplace as apply


def shards_with_an_offset(rank, ranks):
    logits, bitmask = torch.randn(3, 151_936), random_bitmask(3, 151_936)
    shard = logits.chunk(ranks, dim=1)[rank].clone()
    assert shard.shape[1] == 18_992
    apply(shard, bitmask, vocab_offset=rank * 18_992)
    gathered = [torch.empty_like(shard) for _ in range(ranks)]
    dist.all_gather(gathered, shard)
    assert torch.equal(torch.cat(gathered, dim=1), masked(logits, bitmask))


def dtensors(rank, ranks):
    line, square = init_device_mesh("cpu", (4,)), init_device_mesh("cpu", (2, 2))
    logits, bitmask = torch.randn(5, 50_257), random_bitmask(5, 50_257)  # One rank gets no row.
    forms = [
        {},
        {"vocab_size": 30_000},
        {"indices": [4, 1]},
        {"bitmask_indices": [3, -1, 3, 0, 1]},
        {"indices": torch.tensor([0, 3]), "bitmask_indices": [4, 0]},
    ]
    for mesh, placements in [
        (line, [Shard(1)]),
        (line, [Shard(0)]),
        (line, [Replicate()]),
        (square, [Shard(0), Shard(1)]),
        (square, [Shard(1), Shard(1)]),
    ]:
        for options in forms:
            sharded, expected = distribute_tensor(logits.clone(), mesh, placements), logits.clone()
            apply(expected, bitmask, **options)
            best = expected[:, : options.get("vocab_size")].argmax(1)
            assert torch.equal(maskops.masked_argmax(sharded, bitmask, **options), best)
            with CommDebugMode() as communication:
                apply(sharded, bitmask, **options)
            assert communication.get_total_counts() == 0
            assert torch.equal(sharded.full_tensor(), expected), (placements, options)

    for placement in (Shard(0), Replicate()):
        sharded = distribute_tensor(logits.clone(), line, [Shard(0)])
        apply(sharded, distribute_tensor(bitmask, line, [placement]))
        assert torch.equal(sharded.full_tensor(), masked(logits, bitmask))
    with pytest.raises(IndexError):
        apply(sharded, bitmask, indices=[5])
    with pytest.raises(ValueError, match="Shard or Replicate"):
        apply(DTensor.from_local(logits, line, [Partial()]), bitmask)
    maskops.warmup(sharded, bitmask)
    assert maskops.explain(sharded, bitmask).backend.startswith("cpu")

    sharded = distribute_tensor(logits.clone(), line, [Shard(1)])
    torch.compile(apply, fullgraph=True, backend="aot_eager")(sharded, bitmask)
    assert torch.equal(sharded.full_tensor(), masked(logits, bitmask))

    leaf = distribute_tensor(logits.clone(), line, [Shard(1)]).requires_grad_()
    recorded = leaf * 1
    apply(recorded, bitmask)
    recorded.full_tensor().backward(torch.ones_like(logits))
    assert torch.equal(leaf.grad.full_tensor() == 0, masked(logits, bitmask).isinf())


def run_rank(rank, ranks, work, store):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=ranks)
    torch.manual_seed(0)
    work(rank, ranks)
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.parametrize(("work", "ranks"), [(shards_with_an_offset, 8), (dtensors, 4)])
def test_every_rank_agrees_with_one_process(work, ranks, tmp_path):
    torch.multiprocessing.spawn(run_rank, (ranks, work, tmp_path / "store"), nprocs=ranks)
