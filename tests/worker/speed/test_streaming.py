"""Streamed blocks give the results of whole ones, within the room that they have. The CPU plays the device."""

import copy
import random
from itertools import pairwise

import pytest
import torch
from torch import nn

from farm_worker.speed import fp8, streaming, uploader

CPU = torch.device("cpu")
WIDTH = 32
BLOCK_BYTES = WIDTH * (WIDTH + 1) * 4
SPARE_BLOCKS = 2
"""The room that is left for blocks on their way."""
TOKENS = torch.randn(1, 2, WIDTH, generator=torch.Generator().manual_seed(0))


class Card:
    """A device with room to keep so many blocks. It lists the blocks that are uploaded."""

    def __init__(self, monkeypatch, blocks, **settings):
        self.room = (blocks + SPARE_BLOCKS) * BLOCK_BYTES
        self.uploads = []
        self._names = {}
        monkeypatch.setattr(streaming, "WORKING_BYTES", 0)
        monkeypatch.setattr(streaming, "ACTIVATION_COPIES", 0)
        monkeypatch.setattr(streaming, "free_bytes", lambda device: self.room - self.kept_bytes())
        monkeypatch.setattr(streaming, "uploader_for", lambda device: self)
        self.streamer = streaming.Streamer(CPU, **settings)

    def add(self, name, blocks, *, is_denoiser=True):
        model = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(blocks))).requires_grad_(requires_grad=False)
        self._names |= {id(block.weight): (name, index) for index, block in enumerate(model)}
        whole = copy.deepcopy(model)
        self.streamer.add(list(model), denoiser=model if is_denoiser else None)
        return model, whole

    def upload(self, weights):
        self.uploads.append(self._names.get(id(weights[0])))
        return [weight.clone() for weight in weights]

    def kept_bytes(self):
        """A weight in FP8 counts half, as one of 16 bits would."""
        return sum(BLOCK_BYTES // 2 if copies.in_fp8 else BLOCK_BYTES for copies in self.streamer._kept.values())

    def uploads_in(self, work, *args):
        self.uploads.clear()
        work(*args)
        return list(self.uploads)


def in_fp8(layer, tokens):
    return fp8.linear(*fp8.quantize(tokens, fp8.largest(tokens)), layer.weight, layer.bias)


def run_in_fp8(model, tokens=TOKENS, forward=in_fp8):
    for block in model:
        tokens = streaming.around(block, lambda inputs, block=block: forward(block, inputs), fp8=True)(tokens)
    return tokens


@pytest.mark.parametrize("kept", [0, 5, 10, 15, 20])
def test_only_the_blocks_that_dont_fit_are_uploaded_again_and_they_are_spread_out(monkeypatch, kept):
    card = Card(monkeypatch, kept)
    model, whole = card.add("denoiser", 20)
    assert torch.equal(model(TOKENS), whole(TOKENS))
    streamed = [index for _, index in card.uploads_in(model, TOKENS)]
    assert len(streamed) == 20 - kept
    if kept == 15:
        assert min(later - earlier for earlier, later in pairwise([0, *streamed])) >= 3


def test_fp8_takes_the_place_of_the_weights_so_twice_as_many_blocks_stay(monkeypatch):
    card = Card(monkeypatch, 5)
    model, whole = card.add("denoiser", 10)
    wanted = run_in_fp8(whole)
    assert torch.equal(run_in_fp8(model), wanted)
    assert card.uploads_in(run_in_fp8, model) == []
    assert torch.equal(run_in_fp8(model), wanted)


def test_stock_then_fp8_on_each_block_takes_one_upload(monkeypatch):
    card = Card(monkeypatch, 3)
    model, whole = card.add("denoiser", 3)
    run_in_fp8(model)
    card.uploads.clear()
    for block, whole_block in zip(model, whole, strict=True):
        assert torch.equal(block(TOKENS), whole_block(TOKENS))
        assert torch.equal(run_in_fp8([block]), run_in_fp8([whole_block]))
    assert len(card.uploads) == 3


def test_code_that_turns_out_to_want_the_16_bit_values_gets_them(monkeypatch):
    model, whole = Card(monkeypatch, 3).add("denoiser", 3)
    run_in_fp8(model)
    assert torch.equal(run_in_fp8(model, forward=nn.Linear.forward), whole(TOKENS))


def test_the_text_encoder_makes_way_first_and_then_the_idle_expert(monkeypatch):
    card = Card(monkeypatch, 8)
    text_encoder, _ = card.add("text", 4, is_denoiser=False)
    high, _ = card.add("high", 4)
    low, _ = card.add("low", 4)
    for model in (text_encoder, high, low, text_encoder):
        model(TOKENS)
    assert card.uploads_in(high, TOKENS) == card.uploads_in(low, TOKENS) == []

    card.room -= 4 * BLOCK_BYTES
    text_encoder(TOKENS)
    assert card.uploads_in(low, TOKENS) == []
    assert len(card.uploads_in(high, TOKENS)) == 4
    assert card.uploads_in(high, TOKENS) == []


def test_a_larger_call_makes_room_for_its_activations(monkeypatch):
    card = Card(monkeypatch, 4)
    model, _ = card.add("denoiser", 4)
    model(TOKENS)
    monkeypatch.setattr(streaming, "ACTIVATION_COPIES", 1)
    model(torch.zeros(2, WIDTH + 1, WIDTH))
    assert card.kept_bytes() == 2 * BLOCK_BYTES


def test_work_that_runs_out_of_memory_is_repeated_once_with_the_blocks_dropped(monkeypatch):
    card = Card(monkeypatch, 4)
    model, _ = card.add("denoiser", 4)
    model(TOKENS)

    def decode(size):
        if card.room - card.kept_bytes() < size:
            raise torch.OutOfMemoryError
        return "decoded"

    assert streaming.with_room(decode, BLOCK_BYTES) == "decoded"
    assert card.kept_bytes() == 4 * BLOCK_BYTES
    assert streaming.with_room(decode, card.room) == "decoded"
    with pytest.raises(torch.OutOfMemoryError):
        streaming.with_room(decode, card.room + 1)


def test_a_block_that_raises_gets_its_own_weights_back(monkeypatch):
    model, _ = Card(monkeypatch, 1).add("denoiser", 1)
    weight = model[0].weight
    with pytest.raises(RuntimeError):
        model(torch.zeros(1))
    assert model[0].weight is weight


@pytest.mark.parametrize("seed", range(5))
def test_any_order_of_recipes_and_changes_gives_the_results_of_a_whole_model(monkeypatch, seed):
    chance = random.Random(seed)
    card = Card(monkeypatch, chance.randrange(8))
    experts = [card.add(name, 4) for name in ("high", "low")]
    for _ in range(40):
        model, whole = chance.choice(experts)
        index = chance.randrange(4)
        match chance.choice(["stock", "fp8", "change", "replace"]):
            case "stock":
                assert torch.equal(model(TOKENS), whole(TOKENS))
            case "fp8":
                assert torch.equal(run_in_fp8(model), run_in_fp8(whole))
            case "change":
                for weight in (model[index].weight, whole[index].weight):
                    weight.data.mul_(0.9)
                    fp8.forget_copy(weight)
                    streaming.forget(weight)
            case "replace":
                for block in (model[index], whole[index]):
                    block.bias = nn.Parameter(block.bias + 1)
        assert card.kept_bytes() <= card.room - SPARE_BLOCKS * BLOCK_BYTES


def test_weights_of_any_size_and_layout_pass_through_the_few_buffers(monkeypatch):
    monkeypatch.setattr(uploader, "BUFFER_BYTES", 64)
    matrix = torch.randn(37, 11)
    weights = [matrix, matrix.T, matrix.bfloat16(), matrix.to(fp8.FP8), matrix[0, 0], matrix[:0], matrix > 0]
    for found, weight in zip(uploader.Uploader(CPU).upload(weights), weights, strict=True):
        assert (found.dtype, found.stride()) == (weight.dtype, weight.stride())
        assert torch.equal(found.float(), weight.float())
        assert not found.is_set_to(weight)
