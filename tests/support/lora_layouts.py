"""Writes LoRAs as trainers do, and says what merging each by hand adds to the weights."""

import torch


class Trainer:
    """Makes random tensors for a checkpoint's layers. `merged` is that checkpoint with all of them applied."""

    def __init__(self, checkpoint, scale=1.0, seed=0, dtype=torch.float32):
        self.base = checkpoint
        self.merged = {name: tensor.to(torch.float64, copy=True) for name, tensor in checkpoint.items()}
        self.tensors = {}
        self._scale = scale
        self._dtype = dtype
        self._generator = torch.Generator().manual_seed(seed)

    def layers(self, *ndims):
        """Those whose weights have so many axes."""
        weights = [name for name, tensor in self.base.items() if name.endswith(".weight") and tensor.ndim in ndims]
        return [name.removesuffix(".weight") for name in weights]

    def lora(self, layer, alpha=None, dora_axis=None, rank=3):
        weight = self.base[f"{layer}.weight"]
        down = self._random(f"{layer}.lora_down.weight", rank, *weight.shape[1:])
        up = self._random(f"{layer}.lora_up.weight", len(weight), rank, *[1] * (weight.ndim - 2))
        self._add(layer, up.flatten(1) @ down.flatten(1) * self._alpha(layer, alpha, rank), dora_axis)

    def lokr(self, layer, alpha=None, rank=None, dora_axis=None):
        outputs, inputs, *kernel = self.base[f"{layer}.weight"].shape
        left = self._random(f"{layer}.lokr_w1", 2, 2)
        strength = self._alpha(layer, alpha, rank or alpha)
        if rank:
            right = self._random(f"{layer}.lokr_w2_a", outputs // 2, rank)
            right = right @ self._random(f"{layer}.lokr_w2_b", rank, inputs // 2 * torch.Size(kernel).numel())
        else:
            right = self._random(f"{layer}.lokr_w2", outputs // 2, inputs // 2, *kernel)
        right = right.view(outputs // 2, inputs // 2, -1)
        self._add(layer, torch.einsum("ab,cdk->acbdk", left, right) * strength, dora_axis)

    def loha(self, layer, alpha=None, rank=2):
        weight = self.base[f"{layer}.weight"].flatten(1)
        change = self._alpha(layer, alpha, rank)
        for number in (1, 2):
            up = self._random(f"{layer}.hada_w{number}_a", len(weight), rank)
            change = change * (up @ self._random(f"{layer}.hada_w{number}_b", rank, weight.shape[1]))
        self._add(layer, change)

    def tucker(self, layer, rank=2):
        outputs, inputs, *kernel = self.base[f"{layer}.weight"].shape
        down = self._random(f"{layer}.lora_down.weight", rank, inputs, 1, 1)
        mid = self._random(f"{layer}.lora_mid.weight", rank, rank, *kernel)
        up = self._random(f"{layer}.lora_up.weight", outputs, rank, 1, 1)
        self._add(layer, torch.einsum("oa,abhw,bi->oihw", up.flatten(1), mid, down.flatten(1)))

    def diff(self, name):
        """The whole difference of a weight, a bias or a modulation table, under lightx2v's names."""
        layer, _, kind = name.rpartition(".")
        ending = {"weight": "diff", "bias": "diff_b", "modulation": "diff_m"}[kind]
        self.merged[name] += self._scale * self._random(f"{layer}.{ending}", *self.base[name].shape)

    def _random(self, name, *shape):
        self.tensors[name] = (0.2 * torch.randn(shape, generator=self._generator)).to(self._dtype)
        return self.tensors[name].double()

    def _alpha(self, layer, alpha, rank):
        if alpha is None:
            return 1
        self.tensors[f"{layer}.alpha"] = torch.tensor(alpha).to(self._dtype)
        return alpha / rank

    def _add(self, layer, change, dora_axis=None):
        weight = self.base[f"{layer}.weight"].double()
        changed = weight + change.reshape(weight.shape)
        if dora_axis is not None:
            others = [axis for axis in range(weight.ndim) if axis != dora_axis]
            lengths = torch.linalg.vector_norm(changed, dim=others, keepdim=True)
            changed = changed / lengths * self._random(f"{layer}.dora_scale", *lengths.shape)
        self.merged[f"{layer}.weight"] += self._scale * (changed - weight)


def comfy(name):
    return f"diffusion_model.{name}"


def diffsynth(name):
    return name.replace("lora_down.", "lora_A.default.").replace("lora_up.", "lora_B.default.")


def peft(name):
    return "base_model.model." + name.replace("lora_down", "lora_A").replace("lora_up", "lora_B")


def kohya(name, prefix="lora_unet"):
    words = name.split(".")
    cut = -2 if words[-1] == "weight" else -1
    return "_".join([prefix, *words[:cut]]) + "." + ".".join(words[cut:])
