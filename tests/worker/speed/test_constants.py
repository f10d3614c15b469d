"""A CUDA graph must keep alive each table that it reads, wherever the model caches that."""

import gc
import weakref

import torch
from diffusers.models.transformers.transformer_qwenimage import QwenEmbedRope

from farm_worker.speed.constants import constants_of


def test_qwen_images_rotary_table_is_held_after_its_cache_has_let_it_go():
    rope = QwenEmbedRope(theta=10000, axes_dim=[4, 4, 4], scale_rope=True)

    def embed(side):
        return rope([(1, 2, side)], max_txt_seq_len=4, device=torch.device("cpu"))

    embed(2)
    constants = constants_of(lambda: embed(2))
    storages = [weakref.ref(storage) for storage in constants]
    for side in range(3, 200):
        embed(side)
    del constants
    gc.collect()
    assert any(storage() is None for storage in storages), "only the list held the table"


def test_what_the_work_allocates_is_not_held():
    weight = torch.ones(3)
    [constant] = constants_of(lambda: (weight * 2 + torch.ones(3)).sum())
    assert constant is weight.untyped_storage()
