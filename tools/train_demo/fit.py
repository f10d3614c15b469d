"""The optimiser loop: Muon for hidden matrices, AdamW for the rest, one CUDA graph a step."""

import itertools
import time
from collections import defaultdict

import torch


class Muon:
    """Orthogonalised momentum.

    Matrices of one shape are treated as a batch, to launch few kernels.
    """

    def __init__(self, matrices, rate):
        self.rate = rate
        groups = defaultdict(list)
        for matrix in matrices:
            groups[matrix.shape].append(matrix)
        self.groups = [(group, torch.zeros_like(torch.stack(group)).flatten(2)) for group in groups.values()]

    @torch.no_grad()
    def step(self):
        for group, momentum in self.groups:
            gradient = torch.stack([matrix.grad for matrix in group]).flatten(2)
            momentum.lerp_(gradient, 0.05)
            # This scale gives an update the size of AdamW's, so that both share one learning rate.
            update = orthogonalise(gradient.lerp(momentum, 0.95)) * (0.2 * max(gradient.shape[1:]) ** 0.5 * self.rate)
            torch._foreach_sub_(group, [row.view_as(group[0]) for row in update])


def orthogonalise(batch):
    tall = batch.shape[1] > batch.shape[2]
    x = (batch.mT if tall else batch).bfloat16()
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
    return (x.mT if tall else x).float().contiguous()


def fit(model, loss, seconds, peak_rate):
    """Minimise `loss()` for that long. It draws its own batch and must not wait for the device."""
    device = model.device
    on_gpu = device.type == "cuda"
    rate = torch.tensor(0.0, device=device)

    def backward():
        model.zero_grad()
        with torch.autocast(device.type, torch.bfloat16, enabled=on_gpu, cache_enabled=False):
            value = loss()
        value.backward()
        return value.detach()

    def hidden(weight):
        return weight.ndim > 1 and min(weight.flatten(1).shape) >= 16

    def step():
        value = backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        muon.step()
        adam.step()
        return value

    if on_gpu:
        torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream() if on_gpu else None):
        backward()
        trained = [weight for weight in model.parameters() if weight.grad is not None]
        muon = Muon(filter(hidden, trained), rate)
        rest = [weight for weight in trained if not hidden(weight)]
        adam = torch.optim.AdamW(
            rest,
            rate,
            (0.9, 0.99),
            weight_decay=0,
            fused=True,
            capturable=on_gpu,
        )
        for _ in range(3):
            value = step()
    if on_gpu:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            value = step()
    started = time.monotonic()
    for index in itertools.count():
        spent = (time.monotonic() - started) / seconds
        if spent >= 1:
            break
        rate.fill_(peak_rate * min((index + 1) / 150, 1, 1.4 * (1 - spent)))
        if on_gpu:
            graph.replay()
        else:
            value = step()
        reading = value.item()  # waiting for the device keeps the clock honest
        if index % 500 == 0:
            print(
                f"{type(model).__name__}, step {index}, {spent:.0%} of the time: loss {reading:.4f}",
                flush=True,
            )
    model.eval().requires_grad_(False).zero_grad()
