"""Text encoders and VAEs that several families share."""

import diffusers
import transformers

from farm.models.presets import DEMO_FOLDER

LAYERS = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
CLIP = transformers.CLIPTextConfig(
    **LAYERS,
    vocab_size=40,
    bos_token_id=0,
    eos_token_id=1,
    pad_token_id=0,
    projection_dim=16,
)
CHAT = "{% for message in messages %}{{ message.content }}{% endfor %}"


def tokenizer(**settings):
    return transformers.AutoTokenizer.from_pretrained(DEMO_FOLDER / "tokenizer", **settings)


def t5(width=16):
    return transformers.T5EncoderModel(
        transformers.T5Config(vocab_size=40, d_model=width, d_kv=4, d_ff=16, num_layers=1, num_heads=2),
    )


def language_model(kind, layers=2):
    return kind(
        kind.config_class(**LAYERS | {"num_hidden_layers": layers}, vocab_size=40, num_key_value_heads=1, head_dim=8),
    )


def image_vae(channels, kind=diffusers.AutoencoderKL, widths=(4, 8), **more):
    """Each width after the first halves the picture's sides."""
    return kind(
        block_out_channels=widths,
        down_block_types=("DownEncoderBlock2D",) * len(widths),
        up_block_types=("UpDecoderBlock2D",) * len(widths),
        norm_num_groups=2,
        latent_channels=channels,
        layers_per_block=1,
        **more,
    )
