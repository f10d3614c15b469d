"""Pipelines that make video or sound."""

import diffusers
import transformers

from farm.models.presets import DEMO_FOLDER
from tests.support.tiny import denoisers
from tests.support.tiny.parts import CLIP, LAYERS, language_model, t5, tokenizer

VAE = {
    "block_out_channels": (8,) * 4,
    "latent_channels": 4,
    "layers_per_block": 1,
    "norm_num_groups": 2,
}
WAN = {
    "num_attention_heads": 2,
    "attention_head_dim": 12,
    "text_dim": 48,
    "freq_dim": 32,
    "ffn_dim": 32,
    "num_layers": 2,
}


def wan_parts(shift=3.0):
    return {
        "tokenizer": tokenizer(),
        "text_encoder": transformers.UMT5EncoderModel.from_pretrained(DEMO_FOLDER / "text_encoder"),
        "vae": diffusers.AutoencoderKLWan(base_dim=3, dim_mult=[1, 1, 1, 1], num_res_blocks=1),
        "scheduler": diffusers.UniPCMultistepScheduler(
            prediction_type="flow_prediction",
            use_flow_sigmas=True,
            flow_shift=shift,
        ),
    }


def wan():
    return diffusers.WanPipeline(**wan_parts(), transformer=diffusers.WanTransformer3DModel(**WAN))


def wan_two_experts_i2v():
    experts = {
        name: diffusers.WanTransformer3DModel(**WAN, in_channels=36) for name in ("transformer", "transformer_2")
    }
    return diffusers.WanImageToVideoPipeline(**wan_parts(), **experts, boundary_ratio=0.8)


def vace():
    return diffusers.WanVACEPipeline(
        **wan_parts(),
        transformer=diffusers.WanVACETransformer3DModel(**WAN, vace_layers=[0, 1]),
    )


def skyreels():
    transformer = diffusers.SkyReelsV2Transformer3DModel(**WAN, inject_sample_info=True)
    return diffusers.SkyReelsV2DiffusionForcingPipeline(**wan_parts(), transformer=transformer)


def ltx(**scheduler_settings):
    return diffusers.LTXPipeline(
        tokenizer=tokenizer(model_max_length=128),
        text_encoder=t5(),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(**scheduler_settings),
        vae=diffusers.AutoencoderKLLTXVideo(
            latent_channels=8,
            block_out_channels=(8,) * 4,
            decoder_block_out_channels=(8,) * 4,
            layers_per_block=(1,) * 5,
            decoder_layers_per_block=(1,) * 5,
        ),
        transformer=denoisers.ltx(),
    )


def ltx2():
    """It returns sound with its frames."""
    from diffusers.pipelines.ltx2 import LTX2TextConnectors, LTX2Vocoder

    text = transformers.Gemma3Config(
        text_config={**LAYERS, "vocab_size": 40, "num_key_value_heads": 1, "head_dim": 8},
        vision_config={**LAYERS, "image_size": 8, "patch_size": 4},
        mm_tokens_per_image=1,
        image_token_index=39,
    )
    connector = {
        "num_attention_heads": 2,
        "attention_head_dim": 8,
        "num_layers": 1,
        "num_learnable_registers": None,
    }
    connectors = {f"{kind}_connector_{key}": value for kind in ("video", "audio") for key, value in connector.items()}
    return diffusers.LTX2Pipeline(
        tokenizer=tokenizer(),
        text_encoder=transformers.Gemma3ForConditionalGeneration(text),
        connectors=LTX2TextConnectors(caption_channels=16, text_proj_in_factor=2, **connectors),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=diffusers.AutoencoderKLLTX2Video(
            latent_channels=8,
            block_out_channels=(16, 32, 64, 128),
            decoder_block_out_channels=(16, 32, 64),
            layers_per_block=(1,) * 5,
            decoder_layers_per_block=(1,) * 4,
            decoder_spatial_padding_mode="zeros",
            spatial_compression_ratio=32,
            temporal_compression_ratio=8,
        ),
        audio_vae=diffusers.AutoencoderKLLTX2Audio(base_channels=8, num_res_blocks=1, latent_channels=4, mel_bins=8),
        vocoder=LTX2Vocoder(in_channels=16, hidden_channels=64, resnet_kernel_sizes=[3], resnet_dilations=[[1]]),
        transformer=denoisers.ltx2(),
    )


def wan_i2v():
    return diffusers.WanImageToVideoPipeline(
        **wan_parts(),
        transformer=diffusers.WanTransformer3DModel(**WAN, in_channels=36),
    )


def wan_two_experts():
    experts = {name: diffusers.WanTransformer3DModel(**WAN) for name in ("transformer", "transformer_2")}
    return diffusers.WanPipeline(**wan_parts(), **experts, boundary_ratio=0.8)


def modular_wan():
    pipeline = diffusers.WanModularPipeline()
    pipeline.update_components(**wan_parts(), transformer=diffusers.WanTransformer3DModel(**WAN))
    return pipeline


def cogvideox():
    """With a solver that draws noise at every step."""
    return diffusers.CogVideoXPipeline(
        tokenizer=tokenizer(),
        text_encoder=t5(),
        scheduler=diffusers.CogVideoXDPMScheduler(),
        vae=diffusers.AutoencoderKLCogVideoX(**VAE),
        transformer=diffusers.CogVideoXTransformer3DModel(
            num_attention_heads=4,
            attention_head_dim=8,
            in_channels=4,
            out_channels=4,
            time_embed_dim=4,
            text_embed_dim=16,
            num_layers=1,
            sample_width=4,
            sample_height=4,
            sample_frames=9,
        ),
    )


def hunyuan_video():
    return diffusers.HunyuanVideoPipeline(
        tokenizer=tokenizer(),
        text_encoder=language_model(transformers.LlamaModel, 3),
        tokenizer_2=tokenizer(),
        text_encoder_2=transformers.CLIPTextModel(CLIP),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(shift=7.0),
        vae=diffusers.AutoencoderKLHunyuanVideo(**VAE),
        transformer=diffusers.HunyuanVideoTransformer3DModel(
            in_channels=4,
            out_channels=4,
            num_attention_heads=2,
            attention_head_dim=10,
            num_layers=1,
            num_single_layers=1,
            num_refiner_layers=1,
            text_embed_dim=16,
            pooled_projection_dim=16,
            rope_axes_dim=(2, 4, 4),
        ),
    )


def stable_audio():
    """Up to two seconds of stereo, at 512 samples a second."""
    return diffusers.StableAudioPipeline(
        tokenizer=tokenizer(model_max_length=16),
        text_encoder=t5(),
        scheduler=diffusers.EDMDPMSolverMultistepScheduler(prediction_type="v_prediction"),
        projection_model=diffusers.StableAudioProjectionModel(16, 8, min_value=0, max_value=2),
        vae=diffusers.AutoencoderOobleck(
            encoder_hidden_size=12,
            downsampling_ratios=[4, 8],
            channel_multiples=[1, 2],
            decoder_channels=4,
            decoder_input_channels=6,
            sampling_rate=512,
        ),
        transformer=diffusers.StableAudioDiTModel(
            sample_size=32,
            in_channels=6,
            out_channels=6,
            num_layers=1,
            attention_head_dim=8,
            num_attention_heads=2,
            num_key_value_attention_heads=2,
            cross_attention_dim=8,
            time_proj_dim=8,
            global_states_input_dim=16,
            cross_attention_input_dim=8,
        ),
    )
