"""Constructed: only the names of Megatron-Core's own."""

from .strategies.async_utils import AsyncRequest


def save(sharded_state_dict, checkpoint_dir, async_sharded_save=False):
    print("WROTE core", checkpoint_dir, flush=True)
    return AsyncRequest(print, (), []) if async_sharded_save else None
