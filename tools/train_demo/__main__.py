"""Train the `demo` model, a stock WanPipeline, from nothing.

./run python -m tools.train_demo farm/models/demo
"""

import argparse
import itertools
import math
import random

import torch
from diffusers import AutoencoderKLWan, UniPCMultistepScheduler, WanPipeline, WanTransformer3DModel
from diffusers.models.autoencoders.autoencoder_kl_wan import patchify
from diffusers.models.transformers.transformer_wan import WanAttnProcessor
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors
from torch.nn import functional
from transformers import PreTrainedTokenizerFast, UMT5Config, UMT5EncoderModel

from . import clips, whole_clip
from .fit import fit

TOKENS = 16
PIPELINE_TOKENS = 512
TEXT_WIDTH = 48
CAPTIONS_EACH = 400


def make_tokenizer():
    words = Tokenizer(
        models.WordLevel({word: i for i, word in enumerate(clips.VOCABULARY)}, unk_token="<unk>"),
    )
    words.normalizer = normalizers.Lowercase()
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.post_processor = processors.TemplateProcessing(
        single="$A </s>",
        special_tokens=[("</s>", 1)],
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=words,
        pad_token="<pad>",
        eos_token="</s>",
        unk_token="<unk>",
    )


def train_text(tokenizer, device, scale):
    """An encoder that reveals a caption's facts, and its embeddings by [colour, shape, direction, caption]."""
    facts = [row for row in itertools.product(*map(range, clips.CHOICES)) for _ in range(CAPTIONS_EACH)]
    captions = [clips.caption(*row) for row in facts]
    text = tokenizer(captions, padding="max_length", max_length=TOKENS, return_tensors="pt").to(
        device,
    )
    facts = torch.tensor(facts, device=device)
    sizes = {"d_model": TEXT_WIDTH, "d_kv": 12, "d_ff": 64, "num_layers": 2, "num_heads": 4}
    encoder = UMT5EncoderModel(UMT5Config(vocab_size=len(tokenizer), dropout_rate=0, **sizes)).to(
        device,
    )
    head = torch.nn.Linear(TEXT_WIDTH, sum(clips.CHOICES), device=device)
    optimiser = torch.optim.AdamW([*encoder.parameters(), *head.parameters()], 3e-3)

    def embed(rows):
        mask = text.attention_mask[rows]
        return encoder(text.input_ids[rows], mask).last_hidden_state * mask.unsqueeze(2)

    for _ in range(math.ceil(250 * scale)):
        rows = torch.randint(len(facts), (512,), device=device)
        guesses = head(embed(rows).sum(1) / 4).split(clips.CHOICES, 1)
        optimiser.zero_grad()
        sum(map(functional.cross_entropy, guesses, facts[rows].T)).backward()
        optimiser.step()
    encoder.eval().requires_grad_(False)
    return encoder, embed(slice(None)).view(*clips.CHOICES, CAPTIONS_EACH, TOKENS, TEXT_WIDTH)


def draw(painter, count, continuing):
    """Labels, clips, and which clips continue another.

    A third of those change their look, as a new scene may.
    """
    labels = painter.labels(count)
    chance = torch.rand(count, device=painter.device)
    opening = torch.where((chance < continuing / 3).unsqueeze(1), painter.labels(count), labels)
    return labels, painter.paint(labels, opening, chance < continuing), chance < continuing


def train_vae(painter, scale):
    vae = AutoencoderKLWan(
        base_dim=16,
        z_dim=8,
        dim_mult=[2, 3, 3],
        num_res_blocks=1,
        temperal_downsample=[True, True],
        in_channels=48,
        out_channels=48,
        patch_size=4,
        scale_factor_spatial=16,
    ).to(painter.device)
    whole_clip.skip_chunking(vae)

    def loss():
        _, video, _ = draw(painter, math.ceil(12 * scale), 0.8)
        mean, log_variance = whole_clip.encode(vae, video)
        log_variance = log_variance.clamp(-12, 4)
        error = whole_clip.decode(
            vae,
            mean + torch.randn_like(mean) * (log_variance / 2).exp(),
        ) - patchify(video, 4)
        foreground = (video.amax(1, keepdim=True) > 2 * clips.BACKGROUND - 0.95).expand_as(video)
        weight = 1 + 3 * patchify(foreground.float(), 4)
        divergence = (mean**2 + log_variance.exp() - 1 - log_variance).mean() / 2
        return (weight * (error.abs() + error**2)).mean() + 0.002 * divergence

    fit(vae, loss, 85 * scale, 3e-3)
    return vae


def encode_clips(vae, painter, scale):
    batches = []
    for _ in range(math.ceil(400 * scale)):
        labels, video, continues = draw(painter, math.ceil(128 * scale), 0.6)
        with torch.autocast("cuda", torch.bfloat16, enabled=video.is_cuda):
            batches.append((labels, whole_clip.encode(vae, video)[0], continues))
    labels, latents, continues = map(torch.cat, zip(*batches, strict=True))
    deviation, mean = torch.std_mean(latents, (0, 2, 3, 4), keepdim=True)
    # A channel that the VAE left unused must not be blown up into noise for the transformer to
    # model.
    deviation = deviation.clamp(min=0.25 * deviation.max().item())
    vae.register_to_config(
        latents_mean=mean.flatten().tolist(),
        latents_std=deviation.flatten().tolist(),
    )
    return labels, (latents - mean) / deviation, continues


class PaddedAttention(WanAttnProcessor):
    """The pipeline attends to zero padding up to 512 tokens.

    Those keys are alike, so one can weigh for the rest.
    """

    def __init__(self, device):
        super().__init__()
        self.bias = torch.zeros(1, 1, 1, TOKENS, device=device)
        self.bias[..., -1] = math.log(PIPELINE_TOKENS - TOKENS + 1)

    def __call__(self, attention, hidden, text, mask, rotary):
        return super().__call__(
            attention,
            hidden,
            text,
            self.bias.expand(len(hidden), 1, hidden.shape[1], -1),
            rotary,
        )


def train_transformer(labels, latents, continues, embeddings, scale):
    device = latents.device
    batch = math.ceil(384 * scale)
    transformer = WanTransformer3DModel(
        num_attention_heads=4,
        attention_head_dim=48,
        in_channels=8,
        out_channels=8,
        text_dim=TEXT_WIDTH,
        freq_dim=64,
        ffn_dim=512,
        num_layers=6,
        rope_max_seq_len=32,
    ).to(device)
    for block in transformer.blocks:
        block.attn2.set_processor(PaddedAttention(device))
    transformer.compile_repeated_blocks(dynamic=False)
    first = (torch.arange(latents.shape[2], device=device) == 0).view(1, 1, -1, 1, 1)

    def loss():
        rows = torch.randint(len(latents), (batch,), device=device)
        clean = latents[rows]
        noise = torch.randn(batch, *latents.shape[1:], device=device)
        text = embeddings[(*labels[rows].T, torch.randint(CAPTIONS_EACH, (batch,), device=device))]
        level = torch.rand(batch, 1, 1, 1, 1, device=device)
        level = 4 * level / (1 + 3 * level)
        # A given first frame is how image-to-video and long video start.
        given = first & continues[rows].view(-1, 1, 1, 1, 1)
        noisy = torch.where(
            given,
            clean + 0.1 * torch.rand_like(level) * noise,
            torch.lerp(clean, noise, level),
        )
        timesteps = (1000 * level * ~given).expand_as(clean)[:, 0, :, ::2, ::2].flatten(1)
        velocity = transformer(noisy, timesteps, text, return_dict=False)[0]
        return ((velocity.float() - (noise - clean)) ** 2 * ~given).mean()

    fit(transformer, loss, 85 * scale, 2e-3)
    return transformer


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument(
        "--scale",
        type=float,
        default=1,
        help="shrinks times and batches, to try the script out",
    )
    args = parser.parse_args()
    random.seed(0)
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    painter = clips.Painter(torch.device("cuda" if torch.cuda.is_available() else "cpu"))

    tokenizer = make_tokenizer()
    encoder, embeddings = train_text(tokenizer, painter.device, args.scale)
    vae = train_vae(painter, args.scale)
    transformer = train_transformer(*encode_clips(vae, painter, args.scale), embeddings, args.scale)
    scheduler = UniPCMultistepScheduler(
        prediction_type="flow_prediction",
        use_flow_sigmas=True,
        flow_shift=5.0,
    )
    # Half precision halves the files; they load as float32.
    parts = {
        "text_encoder": encoder.cpu(),
        "vae": vae.cpu().half(),
        "transformer": transformer.cpu().half(),
    }
    WanPipeline(
        tokenizer=tokenizer,
        scheduler=scheduler,
        expand_timesteps=True,
        **parts,
    ).save_pretrained(args.folder)


if __name__ == "__main__":
    main()
