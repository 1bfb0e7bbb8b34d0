"""A patched model under DDP and FSDP2, in two gloo processes on loopback."""

import copy
import os
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from support.models import GatedMLP, assert_matches, batch, kernel_inputs, mlp, patched_copy, step
from support.tools import posix_only
from torch import nn

import nonlin


@posix_only
def test_ddp_and_fsdp2(tmp_path):
    env = {
        **os.environ,
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "PYTHONPATH": str(Path(__file__).parents[1]),
        "OMP_NUM_THREADS": "1",
    }
    commands = [[sys.executable, __file__, rank, (tmp_path / "store").as_uri()] for rank in "01"]
    workers = [subprocess.Popen(command, env=env) for command in commands]
    try:
        assert [worker.wait(timeout=240) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()


def shard(model):
    from torch.distributed.fsdp import fully_shard

    for part in (*model, model):
        fully_shard(part, mesh=dist.init_device_mesh("cpu", (2,)))
    return model


def work(rank):
    torch.manual_seed(0)
    stock = nn.Sequential(GatedMLP(), mlp(nn.PReLU()), mlp(nn.GELU()), mlp(nn.ReLU6()))
    whole = batch(16)
    x = whole.chunk(2)[rank]
    expected = [gradient / 2 for gradient in step(stock, whole)[1:]]
    stock.zero_grad()

    def check(model, kernels):
        for _ in range(2):
            gradients = step(model, x)[1:]
            assert_matches([getattr(g, "full_tensor", g.clone)() for g in gradients], expected)
        assert len(kernel_inputs(model(x))) == kernels

    check(nn.parallel.DistributedDataParallel(patched_copy(stock, recompute=True)), 4)
    before, after = shard(patched_copy(stock, recompute=True)), shard(copy.deepcopy(stock))
    nonlin.patch(after, recompute=True)
    for model in (before, after):
        check(model, 4)
        nonlin.unpatch(model)
        check(model, 0)


if __name__ == "__main__":
    number, store = int(sys.argv[1]), sys.argv[2]
    dist.init_process_group("gloo", store, timedelta(seconds=120), world_size=2, rank=number)
    work(number)
    dist.destroy_process_group()
