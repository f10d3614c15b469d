"""Projects whole videos on 2, 4 and 8 GPUs, from times measured on one. Random weights, `lossless`.

./run python -m bench.speed.projections [NAME ...] [--link 300]

Two GPUs take one of a step's two calls each. More of them split each call's tokens too. The slowest rank's share
is timed alone, and the bytes that it sends are divided by the link's speed, with no overlap. The first step, the
prompt and the VAE run on one GPU. `bench.speed.sequence` measures split calls where there are several GPUs.
"""

import copy
from dataclasses import dataclass, field

import diffusers
import torch
import transformers

from bench import command_line, timing
from bench.models import TOY_T5, TOY_WAN_VAE, UMT5_XXL, WAN22_VAE
from bench.speed import ranks
from bench.speed.call_timing import DEVICE, seconds_of_call
from farm_worker.speed.half_vae import HalfVae
from farm_worker.speed.regions import configure_compiler
from farm_worker.speed.sequence.group import Alone
from farm_worker.speed.sequence.launcher import Split

GPUS = (2, 4, 8)
LATENT_FRAMES = 21
HOST_BYTES_A_SECOND = 1e9
"""For the calls and outputs that pass between engines through the host."""
FILE_SECONDS_A_PIXEL = 0.6 / (832 * 480)
"""Encoding and uploading 81 frames, as `bench.speed` measures it."""
FROM_A_PICTURE = {"in_channels": 36, "image_dim": 1280, "added_kv_proj_dim": 5120}


@dataclass(frozen=True)
class Video:
    transformer: str
    width: int
    height: int
    steps: int
    published: str
    """SGLang on H100s, from mickqian/diffusion-bench-framework, July 2026."""
    changes: dict = field(default_factory=dict)


VIDEOS = {
    "wan-1.3b": Video("1.3b", 832, 480, 50, "25.0 s on 2"),
    "wan-5b": Video("5b", 1280, 704, 50, "30.6 s on 2"),
    "wan-14b-i2v": Video("14b", 832, 480, 40, "57.1 s on 4", FROM_A_PICTURE),
    "wan-a14b": Video("14b", 1280, 720, 40, "204 s on 4"),
}


class Bench:
    def __init__(self, name, *, toy):
        self._name = name
        self._video = VIDEOS[name]
        self._toy = toy
        self._recipe = ranks.recipe_of("lossless", compiled=not toy)
        changes = self._video.changes | {"num_layers": 2}
        if toy:
            changes |= ranks.TOY | ({"added_kv_proj_dim": 128} if "image_dim" in changes else {})
        self._model = ranks.build_wan(self._video.transformer, **changes)
        self._executor = ranks.executor_of(self._model)
        self._executor.prepare(self._recipe)

        vae_config = WAN22_VAE if self._video.transformer == "5b" else {}
        with DEVICE:
            self._vae = diffusers.AutoencoderKLWan(**vae_config | (TOY_WAN_VAE if toy else {})).eval()
        self._half_vae = HalfVae(self._vae, self._model.proj_out.weight.dtype)
        scale = self._vae.config.scale_factor_spatial
        self._sides = (2, 4, 4) if toy else (LATENT_FRAMES, self._video.height // scale, self._video.width // scale)
        self._call = ranks.call_of(self._model, *self._sides)

    def warm(self):
        """Compile, with few blocks and frames."""
        for size in (1, 2, 4):
            self._run(size)
        self._decode(frames=3)
        self._time_prompts()
        torch.cuda.empty_cache()

    def measure(self, link):
        """Return a row of the table. Blocks after the second share its weights, which is no quicker."""
        depth = 3 if self._toy else ranks.depth_of(self._video.transformer)
        self._model.blocks.extend([self._model.blocks[1]] * (depth - 2))
        whole = self._time_share(1, link)
        shares = {gpus: whole if gpus == 2 else self._time_share(gpus // 2, link) for gpus in GPUS}
        unsplit = self._time_the_rest()

        steps = self._video.steps
        output_bytes = self._call.tensors[0].nbytes
        call_bytes = sum(tensor.nbytes for tensor in self._call.tensors)
        cells = [self._name, f"{unsplit + 2 * steps * whole:.1f} s"]
        for gpus, share in shares.items():
            # The helpers get their copies of a call one after another.
            through_host = ((gpus - 1) * call_bytes + output_bytes) / HOST_BYTES_A_SECOND
            cells.append(f"{unsplit + 2 * whole + (steps - 1) * (share + through_host):.1f} s")
        torch.cuda.empty_cache()
        return f"| {' | '.join(cells)} | {self._video.published} |"

    def _run(self, size):
        """Run the last rank's share, which is the largest, and return the bytes that it sent."""
        if size == 1:
            self._executor.launch(self._call, replayable=False)
            return 0
        alone = Alone(size - 1, size)
        self._executor.launch_split(self._call, Split(self._recipe, size), alone)
        return alone.sent_bytes

    def _time_share(self, size, link):
        sent = []
        samples = timing.sample(lambda: seconds_of_call(lambda: sent.append(self._run(size))), 7, within_seconds=1.2)
        seconds = timing.median_ms(samples) / 1000
        timing.say(f"{self._name}, 1/{size} of a call: {seconds:.3f} s, and {sent[0] / 1e9:.2f} GB sent")
        return seconds + sent[0] / link

    def _time_the_rest(self):
        self._decode(frames=2)  # the allocator takes its memory again
        parts = {"prompts": self._time_prompts(), "decoding": seconds_of_call(lambda: self._decode(self._sides[0]))}
        if self._video.changes:
            parts["the picture"] = self._time_encoding()
        parts["the file"] = FILE_SECONDS_A_PIXEL * self._video.width * self._video.height
        timing.say(f"{self._name}: " + ", ".join(f"{part} {seconds:.2f} s" for part, seconds in parts.items()))
        return sum(parts.values())

    def _time_prompts(self):
        """Two prompts, through layers that share their weights."""
        sizes = UMT5_XXL | {"vocab_size": 64, "num_layers": 1} | (TOY_T5 if self._toy else {})
        with DEVICE:
            encoder = transformers.UMT5EncoderModel(transformers.UMT5Config(**sizes)).eval().bfloat16()
            tokens = torch.ones(1, 512, dtype=torch.long)
        encoder.encoder.block.extend([encoder.encoder.block[0]] * (UMT5_XXL["num_layers"] - 1))
        return 2 * min(seconds_of_call(lambda: encoder(tokens)) for _ in range(2))

    def _decode(self, frames):
        latents = torch.randn(1, self._vae.config.z_dim, frames, *self._sides[1:], device=DEVICE)
        vae = self._half_vae.ready(compiled=not self._toy)
        copy.copy(vae).decode(self._half_vae.convert(latents))

    def _time_encoding(self):
        """The pipeline pads its picture with blank frames, and encodes them all with the stock VAE."""
        frames, height, width = self._sides
        video = torch.zeros(1, 3, 4 * frames - 3, 8 * height, 8 * width, device=DEVICE)
        self._vae.encode(video[:, :, :9])
        return seconds_of_call(lambda: self._vae.encode(video))


@torch.no_grad()
def main():
    parser = command_line.parser(__doc__)
    parser.add_argument("names", nargs="*", default=list(VIDEOS), help=", ".join(VIDEOS))
    parser.add_argument("--link", type=float, default=300, help="GB/s that a GPU sends, in an all-to-all")
    parser.add_argument("--toy", action="store_true", help="tiny models, to try the script out")
    options = parser.parse_args()
    configure_compiler(lambda compiling: None)
    rows = []
    for name in options.names:
        bench = Bench(name, toy=options.toy)
        bench.warm()
        rows.append(bench.measure(options.link * 1e9))
    print(f"\nProjections, not measurements, at {options.link:g} GB/s.\n")
    print("| Video | 1 GPU | 2 | 4 | 8 | Published |\n|---|---|---|---|---|---|", *rows, sep="\n")


if __name__ == "__main__":
    main()
