"""The quicker ways to decode are near the stock one, and one job's latents never turn them off for others."""

import pytest
import torch
from diffusers import AutoencoderKL

from farm_worker.speed import wan
from farm_worker.speed.decoder import Decoder
from farm_worker.speed.distance import relative_l2
from farm_worker.speed.recipe import Recipe
from farm_worker.speed.verifying.verifier import Verifier
from tests.support import tiny
from tests.support.planted import overflow_finitely

HALF = Recipe(half_vae=True, verifies=True)


@pytest.fixture(autouse=True)
def seeded_and_without_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def decoding(vae, recipe):
    """A function that decodes by a recipe, and the notes that it leaves."""
    notes = []
    verifier = Verifier("revision", torch.device("cpu"), lambda verdict: None, notes.append, lambda: None)
    stand_in = Decoder(vae, torch.float16, notes.append).stand_in(recipe, verifier)
    return lambda latents: stand_in.decode(latents)[0], notes


def is_halved(decode, vae, latents):
    return 0 < relative_l2(decode(latents), vae.decode(latents)[0]) < 0.01


@pytest.mark.parametrize(("build", "shape"), [(tiny.wan, (1, 16, 2, 4, 4)), (tiny.stable_diffusion, (1, 4, 8, 8))])
def test_latents_that_overflow_half_precision_are_decoded_in_full_and_the_next_in_half(build, shape):
    vae = build().vae
    latents = torch.randn(shape)
    decode, notes = decoding(vae, HALF)
    assert torch.equal(decode(latents * 1e6), vae.decode(latents * 1e6)[0])
    assert is_halved(decode, vae, latents)
    assert notes == []


def test_a_vae_that_overflows_on_any_latents_is_halved_no_more():
    vae = tiny.stable_diffusion().vae
    vae.post_quant_conv.weight *= 1e6
    latents = torch.randn(1, 4, 8, 8)
    decode, notes = decoding(vae, HALF)
    for _ in range(2):
        assert torch.equal(decode(latents), vae.decode(latents)[0])
    [note] = notes
    assert "not finite" in note


def test_a_vae_that_overflows_and_stays_finite_decodes_in_its_own_precision():
    vae = tiny.stable_diffusion().vae
    overflow_finitely(vae)
    latents = torch.randn(1, 4, 8, 8)
    halved, _ = decoding(vae, Recipe(half_vae=True))
    assert halved(latents).isfinite().all()
    assert relative_l2(halved(latents), vae.decode(latents)[0]) > 0.1

    decode, notes = decoding(vae, HALF)
    assert torch.equal(decode(latents), vae.decode(latents)[0])
    [note] = notes
    assert "% off" in note


def test_ltx_2s_vae_is_halved_rightly_though_its_squares_pass_float16():
    vae = tiny.ltx2().vae
    latents = torch.randn(1, vae.config.latent_channels, 2, 4, 4)
    first_layer = vae.decoder.conv_in
    gain = 514 / first_layer(latents).abs().max()
    for weight in first_layer.parameters():
        weight *= gain
    decode, notes = decoding(vae, HALF)
    assert is_halved(decode, vae, latents)
    assert notes == []


@pytest.mark.parametrize(
    ("options", "may_halve"),
    [({}, True), ({"component_dtypes": {"vae": "float32"}}, False), ({"dtype": "float32"}, False)],
)
def test_a_precision_that_the_admin_chose_is_kept(harness_of, options, may_halve):
    harness, _ = harness_of(tiny.wan, **options)
    assert harness.pipeline.vae.dtype == torch.float32
    assert harness.model.runner.traits.can_halve_vae == may_halve


def test_latents_that_the_stock_vae_refuses_too_change_nothing():
    vae = tiny.stable_diffusion().vae
    decode, notes = decoding(vae, HALF)
    for side in range(8, 13):
        with pytest.raises(RuntimeError, match="channels"):
            decode(torch.randn(1, 3, side, side))
    assert is_halved(decode, vae, torch.randn(1, 4, 8, 8))
    assert notes == []


def test_a_size_on_which_only_half_precision_fails_leaves_other_sizes_halved():
    def refuse_wide_halves(module, args):
        if args[0].dtype == torch.float16 and args[0].shape[-1] > 8:
            raise RuntimeError("no kernel for that")

    vae = tiny.stable_diffusion().vae
    vae.decoder.register_forward_pre_hook(refuse_wide_halves)
    decode, notes = decoding(vae, HALF)
    assert is_halved(decode, vae, torch.randn(1, 4, 8, 8))
    wide = torch.randn(1, 4, 8, 12)
    assert torch.equal(decode(wide), vae.decode(wide)[0])
    assert "no kernel for that" in notes[0]
    assert is_halved(decode, vae, torch.randn(1, 4, 8, 8))


def test_tiles_are_used_only_while_memory_is_short(monkeypatch):
    vae = tiny.stable_diffusion().vae
    latents = torch.randn(1, 4, 32, 32)
    whole = vae.decode(latents)[0]
    decode, notes = decoding(vae, Recipe(tiles_if_needed=True))
    stock_decode = AutoencoderKL.decode

    def decode_in_little_memory(self, latents):
        if not self.use_tiling:
            raise torch.OutOfMemoryError
        return stock_decode(self, latents)

    with monkeypatch.context() as patch:
        patch.setattr(AutoencoderKL, "decode", decode_in_little_memory)
        assert not torch.equal(decode(latents), whole)
    assert "in tiles" in notes[0]
    assert torch.equal(decode(latents), whole)


def test_latents_too_absurd_to_verify_on_are_decoded_the_stock_way():
    vae = tiny.stable_diffusion().vae
    overflow_finitely(vae)
    latents = torch.randn(1, 4, 8, 8) * 1000
    decode, notes = decoding(vae, HALF)
    assert torch.equal(decode(latents), vae.decode(latents)[0])
    assert notes == []


def test_a_stock_decode_that_would_need_tiles_drops_nothing(monkeypatch):
    vae = tiny.stable_diffusion().vae
    stock_decode = AutoencoderKL.decode

    def decode_in_little_memory(self, latents):
        if self.dtype == torch.float32 and not self.use_tiling:
            raise torch.OutOfMemoryError
        return stock_decode(self, latents)

    latents = torch.randn(1, 4, 32, 32)
    wanted = vae.decode(latents)[0]
    monkeypatch.setattr(AutoencoderKL, "decode", decode_in_little_memory)
    decode, notes = decoding(vae, Recipe(half_vae=True, verifies=True, tiles_if_needed=True))
    assert 0 < relative_l2(decode(latents), wanted) < 0.01
    [note] = notes
    assert "unverified" in note


def test_wans_vae_decodes_the_same_with_fewer_copies():
    vae = tiny.wan().vae
    latents = torch.randn(1, 16, 4, 4, 4, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        wanted = vae.decode(latents)[0]
        wan.spare_copies(vae)
        assert relative_l2(vae.decode(latents)[0], wanted) < 1e-3
