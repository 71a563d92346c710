"""Serves one layer's experts on several ranks, and balances them while it runs.

torchrun --nproc-per-node 2 examples/expert_parallel.py CHECKPOINT
"""

import os
import sys

import moeq
import torch
import torch.distributed as dist

has_gpu_each = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if has_gpu_each else "cpu")
if has_gpu_each:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if has_gpu_each else "gloo")

experts = moeq.load_experts(
    sys.argv[1], layer=0, device=device, parallel=moeq.ExpertParallel(exchange="all_to_all")
)

# Each rank has its own tokens, and they all favour the experts that start on rank 0.
torch.manual_seed(dist.get_rank())
favour = torch.zeros(experts.num_experts).index_fill(0, experts.placement[0], 2.0)
scores, ids = (torch.randn(512, experts.num_experts) + favour).topk(2)
x = torch.randn(512, experts.hidden_size, dtype=torch.bfloat16)
inputs = x.to(device), ids.to(device), scores.softmax(dim=1).to(device)

before, old = experts(*inputs).float(), experts.placement
result = moeq.rebalance(experts)
after = experts(*inputs).float()

if dist.get_rank() == 0:
    for name, placement in (("before", old), ("after", result.placement[0])):
        per_copy = result.loads[0] / placement.flatten().bincount()
        print(f"choices per rank {name}: {per_copy[placement].sum(dim=1).int().tolist()}")
    change = (after - before).norm() / before.norm()
    print(f"{result.moved} experts moved, and the output changed by {change:.1e}")
dist.destroy_process_group()
