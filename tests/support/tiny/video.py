"""Pipelines that make video or sound."""

import diffusers as d
import transformers as t

from farm.models.presets import DEMO_FOLDER
from tests.support.tiny.parts import CLIP, LAYERS, language_model, t5, tokenizer

VAE = {"block_out_channels": (8,) * 4, "latent_channels": 4, "layers_per_block": 1, "norm_num_groups": 2}
WAN = {
    "num_attention_heads": 2,
    "attention_head_dim": 12,
    "text_dim": 48,
    "freq_dim": 32,
    "ffn_dim": 32,
    "num_layers": 2,
}


def _wan_parts():
    return {
        "tokenizer": tokenizer(),
        "text_encoder": t.UMT5EncoderModel.from_pretrained(DEMO_FOLDER / "text_encoder"),
        "vae": d.AutoencoderKLWan(base_dim=3, dim_mult=[1, 1, 1, 1], num_res_blocks=1),
        "scheduler": d.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0),
    }


def wan():
    return d.WanPipeline(**_wan_parts(), transformer=d.WanTransformer3DModel(**WAN))


def wan_two_experts_i2v():
    experts = {name: d.WanTransformer3DModel(**WAN, in_channels=36) for name in ("transformer", "transformer_2")}
    return d.WanImageToVideoPipeline(**_wan_parts(), **experts, boundary_ratio=0.8)


def vace():
    return d.WanVACEPipeline(**_wan_parts(), transformer=d.WanVACETransformer3DModel(**WAN, vace_layers=[0, 1]))


def skyreels():
    transformer = d.SkyReelsV2Transformer3DModel(**WAN, inject_sample_info=True)
    return d.SkyReelsV2DiffusionForcingPipeline(**_wan_parts(), transformer=transformer)


def ltx(**solver):
    ones, eights = (1,) * 5, (8,) * 4
    return d.LTXPipeline(
        tokenizer=tokenizer(model_max_length=128),
        text_encoder=t5(),
        scheduler=d.FlowMatchEulerDiscreteScheduler(**solver),
        vae=d.AutoencoderKLLTXVideo(
            latent_channels=8, block_out_channels=eights, decoder_block_out_channels=eights,
            layers_per_block=ones, decoder_layers_per_block=ones,
        ),
        transformer=d.LTXVideoTransformer3DModel(
            in_channels=8, out_channels=8, num_attention_heads=4, attention_head_dim=8,
            cross_attention_dim=32, num_layers=1, caption_channels=16,
        ),
    )  # fmt: skip


def ltx2():
    """It returns sound with its frames."""
    from diffusers.pipelines.ltx2 import LTX2TextConnectors, LTX2Vocoder

    text = t.Gemma3Config(
        text_config={**LAYERS, "vocab_size": 40, "num_key_value_heads": 1, "head_dim": 8},
        vision_config={**LAYERS, "image_size": 8, "patch_size": 4},
        mm_tokens_per_image=1, image_token_index=39,
    )  # fmt: skip
    connector = {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 1, "num_learnable_registers": None}
    connectors = {f"{kind}_connector_{key}": value for kind in ("video", "audio") for key, value in connector.items()}
    return d.LTX2Pipeline(
        tokenizer=tokenizer(),
        text_encoder=t.Gemma3ForConditionalGeneration(text),
        connectors=LTX2TextConnectors(caption_channels=16, text_proj_in_factor=2, **connectors),
        scheduler=d.FlowMatchEulerDiscreteScheduler(),
        vae=d.AutoencoderKLLTX2Video(
            latent_channels=8, block_out_channels=(16, 32, 64, 128), decoder_block_out_channels=(16, 32, 64),
            layers_per_block=(1,) * 5, decoder_layers_per_block=(1,) * 4, decoder_spatial_padding_mode="zeros",
            spatial_compression_ratio=32, temporal_compression_ratio=8,
        ),
        audio_vae=d.AutoencoderKLLTX2Audio(base_channels=8, num_res_blocks=1, latent_channels=4, mel_bins=8),
        vocoder=LTX2Vocoder(in_channels=16, hidden_channels=64, resnet_kernel_sizes=[3], resnet_dilations=[[1]]),
        transformer=d.LTX2VideoTransformer3DModel(
            in_channels=8, out_channels=8, num_attention_heads=2, attention_head_dim=8, cross_attention_dim=16,
            audio_in_channels=8, audio_out_channels=8, audio_num_attention_heads=2, audio_attention_head_dim=4,
            audio_cross_attention_dim=8, num_layers=1, caption_channels=16,
        ),
    )  # fmt: skip


def wan_i2v():
    return d.WanImageToVideoPipeline(**_wan_parts(), transformer=d.WanTransformer3DModel(**WAN, in_channels=36))


def wan_two_experts():
    experts = {name: d.WanTransformer3DModel(**WAN) for name in ("transformer", "transformer_2")}
    return d.WanPipeline(**_wan_parts(), **experts, boundary_ratio=0.8)


def modular_wan():
    pipeline = d.WanModularPipeline()
    pipeline.update_components(**_wan_parts(), transformer=d.WanTransformer3DModel(**WAN))
    return pipeline


def cogvideox():
    """With a solver that draws noise at every step."""
    return d.CogVideoXPipeline(
        tokenizer=tokenizer(), text_encoder=t5(), scheduler=d.CogVideoXDPMScheduler(),
        vae=d.AutoencoderKLCogVideoX(**VAE),
        transformer=d.CogVideoXTransformer3DModel(
            num_attention_heads=4, attention_head_dim=8, in_channels=4, out_channels=4, time_embed_dim=4,
            text_embed_dim=16, num_layers=1, sample_width=4, sample_height=4, sample_frames=9,
        ),
    )  # fmt: skip


def hunyuan_video():
    return d.HunyuanVideoPipeline(
        tokenizer=tokenizer(), text_encoder=language_model(t.LlamaModel, 3), tokenizer_2=tokenizer(),
        text_encoder_2=t.CLIPTextModel(CLIP), scheduler=d.FlowMatchEulerDiscreteScheduler(shift=7.0),
        vae=d.AutoencoderKLHunyuanVideo(**VAE),
        transformer=d.HunyuanVideoTransformer3DModel(
            in_channels=4, out_channels=4, num_attention_heads=2, attention_head_dim=10, num_layers=1,
            num_single_layers=1, num_refiner_layers=1, text_embed_dim=16, pooled_projection_dim=16,
            rope_axes_dim=(2, 4, 4),
        ),
    )  # fmt: skip


def stable_audio():
    """Up to two seconds of stereo, at 512 samples a second."""
    return d.StableAudioPipeline(
        tokenizer=tokenizer(model_max_length=16), text_encoder=t5(),
        scheduler=d.EDMDPMSolverMultistepScheduler(prediction_type="v_prediction"),
        projection_model=d.StableAudioProjectionModel(16, 8, min_value=0, max_value=2),
        vae=d.AutoencoderOobleck(
            encoder_hidden_size=12, downsampling_ratios=[4, 8], channel_multiples=[1, 2], decoder_channels=4,
            decoder_input_channels=6, sampling_rate=512,
        ),
        transformer=d.StableAudioDiTModel(
            sample_size=32, in_channels=6, out_channels=6, num_layers=1, attention_head_dim=8, num_attention_heads=2,
            num_key_value_attention_heads=2, cross_attention_dim=8, time_proj_dim=8, global_states_input_dim=16,
            cross_attention_input_dim=8,
        ),
    )  # fmt: skip
