"""Two nodes on NCCL. They share the GPU, so each tells NCCL that it is another host."""

import os
import subprocess
import sys

import pytest

from shardlab.ranks.devices import ON_LOOPBACK
from tests.cuda import standin
from tests.nodes import culprits, dump_folder, run_on_two_nodes
from tests.system import free_port, running

OWN_HOST = """import os
os.environ.update(NCCL_HOSTID="node" + os.environ["RANK"], NCCL_NET="Socket")
"""
STALLS = """import time, torch, torch.distributed as dist
dist.init_process_group("nccl")
x = torch.ones(2, device="cuda")
dist.all_reduce(x)
if dist.get_rank() == 1:
    time.sleep(600)
dist.all_reduce(x)
x.tolist()
"""
ADDS = """import shardlab, torch
x = torch.ones(1, device=shardlab.init())
torch.distributed.all_reduce(x)
print(x)
"""


@pytest.mark.skipif(standin.ACTIVE, reason="its calls block the host, and never time out")
def test_a_timeout_leaves_dumps_that_name_the_stalled_rank(tmp_path):
    codes, outputs = run_on_two_nodes(tmp_path, OWN_HOST + STALLS, cpu=False, timeout=15)
    print(*outputs, sep="\n\n")
    assert codes == [1, 1]
    assert culprits(dump_folder(outputs[0])) == [1]


def test_a_script_exits_without_destroying_its_process_group():
    world = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "1", "LOCAL_RANK": "0"}
    world |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())} | ON_LOOPBACK

    def node(rank):
        env = os.environ | world | {"RANK": str(rank)}
        return running(sys.executable, "-c", OWN_HOST + ADDS, env=env, stdout=subprocess.PIPE)

    with node(0) as first, node(1) as second:
        for process in first, second:
            assert b"tensor([2.], device='cuda:0')" in process.communicate(timeout=200)[0]
            assert process.returncode == 0
