"""This process's place in a distributed job."""

import torch.distributed as dist


def world_size() -> int:
    return int(dist.get_world_size()) if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return int(dist.get_rank()) if world_size() > 1 else 0
