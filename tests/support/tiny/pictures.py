"""Pipelines that make pictures."""

import diffusers
import transformers

from tests.support.tiny import denoisers
from tests.support.tiny.parts import CHAT, CLIP, LAYERS, image_vae, language_model, t5, tokenizer


def _unet(**more):
    return diffusers.UNet2DConditionModel(
        sample_size=16,
        block_out_channels=(8, 16),
        layers_per_block=1,
        norm_num_groups=2,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        **more,
    )


def stable_diffusion(*, filtered=False):
    """With an ancestral sampler, which draws noise at every step.

    `filtered` adds a checker that blocks everything.
    """
    from diffusers.pipelines.stable_diffusion import StableDiffusionSafetyChecker

    guard = {"safety_checker": None, "feature_extractor": None}
    if filtered:
        vision = {**LAYERS, "image_size": 8, "patch_size": 4}
        checker = StableDiffusionSafetyChecker(
            transformers.CLIPConfig(text_config=CLIP.to_dict(), vision_config=vision),
        )
        checker.concept_embeds_weights.data.fill_(-2)
        guard = {
            "safety_checker": checker,
            "feature_extractor": transformers.CLIPImageProcessor(size=8, crop_size=8),
        }
    return diffusers.StableDiffusionPipeline(
        tokenizer=tokenizer(model_max_length=16),
        text_encoder=transformers.CLIPTextModel(CLIP),
        scheduler=diffusers.EulerAncestralDiscreteScheduler(steps_offset=1),
        vae=image_vae(4),
        unet=_unet(cross_attention_dim=16),
        requires_safety_checker=False,
        **guard,
    )


def sdxl():
    return diffusers.StableDiffusionXLPipeline(
        tokenizer=tokenizer(model_max_length=16),
        text_encoder=transformers.CLIPTextModel(CLIP),
        tokenizer_2=tokenizer(model_max_length=16),
        text_encoder_2=transformers.CLIPTextModelWithProjection(CLIP),
        scheduler=diffusers.EulerDiscreteScheduler(steps_offset=1),
        vae=image_vae(4),
        unet=_unet(
            cross_attention_dim=32,
            addition_embed_type="text_time",
            addition_time_embed_dim=8,
            projection_class_embeddings_input_dim=64,
            use_linear_projection=True,
        ),
    )


def sd3():
    return diffusers.StableDiffusion3Pipeline(
        tokenizer=tokenizer(model_max_length=16),
        text_encoder=transformers.CLIPTextModelWithProjection(CLIP),
        tokenizer_2=tokenizer(model_max_length=16),
        text_encoder_2=transformers.CLIPTextModelWithProjection(CLIP),
        tokenizer_3=tokenizer(),
        text_encoder_3=t5(32),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=image_vae(4, shift_factor=0.1),
        transformer=diffusers.SD3Transformer2DModel(
            sample_size=16,
            in_channels=4,
            out_channels=4,
            num_layers=2,
            attention_head_dim=8,
            num_attention_heads=2,
            joint_attention_dim=32,
            caption_projection_dim=16,
            pooled_projection_dim=32,
        ),
    )


def flux():
    return diffusers.FluxPipeline(
        tokenizer=tokenizer(model_max_length=16),
        text_encoder=transformers.CLIPTextModel(CLIP),
        tokenizer_2=tokenizer(model_max_length=128),
        text_encoder_2=t5(),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=image_vae(1, shift_factor=0.1),
        transformer=denoisers.flux(),
    )


def flux2(kind=diffusers.Flux2KleinPipeline):
    """Its pipeline reads the text encoder's layers 9, 18 and 27."""
    return kind(
        tokenizer=tokenizer(chat_template=CHAT),
        text_encoder=language_model(transformers.Qwen3ForCausalLM, 27),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=image_vae(1, diffusers.AutoencoderKLFlux2),
        is_distilled=True,
        transformer=denoisers.flux2(joint_attention_dim=48),
    )


def flux2_kv():
    """Its denoiser's first call fills a cache of the reference picture's keys and values, which the rest read."""
    return flux2(diffusers.Flux2KleinKVPipeline)


def qwen_image():
    rope = {"rope_type": "default", "mrope_section": [1, 1, 2], "rope_theta": 1e4}
    text = transformers.Qwen2_5_VLConfig(
        text_config={**LAYERS, "vocab_size": 40, "num_key_value_heads": 1, "rope_parameters": rope},
        vision_config={
            "depth": 1,
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_heads": 2,
            "out_hidden_size": 16,
        },
    )
    return diffusers.QwenImagePipeline(
        tokenizer=tokenizer(),
        text_encoder=transformers.Qwen2_5_VLForConditionalGeneration(text),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=diffusers.AutoencoderKLQwenImage(
            base_dim=4,
            z_dim=4,
            dim_mult=[1, 1, 1],
            num_res_blocks=1,
            temperal_downsample=[False, True],
            latents_mean=[0.0] * 4,
            latents_std=[1.0] * 4,
        ),
        transformer=denoisers.qwen_image(),
    )


def z_image():
    return diffusers.ZImagePipeline(
        tokenizer=tokenizer(chat_template=CHAT),
        text_encoder=language_model(transformers.Qwen3Model),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        vae=image_vae(16, shift_factor=0.1),
        transformer=diffusers.ZImageTransformer2DModel(
            dim=32,
            n_layers=1,
            n_refiner_layers=1,
            n_heads=2,
            n_kv_heads=2,
            cap_feat_dim=16,
            axes_dims=[8, 4, 4],
        ),
    )
