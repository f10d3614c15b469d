"""The training data: one coloured shape sliding across a dark square, and captions for it."""

import random

import torch

SIZE = 128
FRAMES = 17
SPEED = 4
BACKGROUND = 0.1
COLOURS = {
    "red": (0.92, 0.15, 0.15),
    "green": (0.15, 0.82, 0.2),
    "blue": (0.18, 0.3, 0.95),
    "yellow": (0.95, 0.88, 0.15),
    "purple": (0.7, 0.2, 0.88),
    "white": (0.93, 0.93, 0.93),
}
SHAPES = ["circle", "square", "triangle"]
DIRECTIONS = {"left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}
VERBS = ["moving", "moves", "sliding", "slides", "going", "drifting", "flying"]
FILLERS = [
    "a",
    "the",
    "video",
    "of",
    "slowly",
    "smoothly",
    "on",
    "dark",
    "background",
    "to",
    "is",
    "and",
    ",",
    ".",
]
VOCABULARY = ["<pad>", "</s>", "<unk>", *COLOURS, *SHAPES, *DIRECTIONS, *VERBS, *FILLERS]
CHOICES = (len(COLOURS), len(SHAPES), len(DIRECTIONS))


class Painter:
    """Draws clips with device tensors only, so that drawing can sit inside a CUDA graph."""

    def __init__(self, device):
        self.device = device
        self.colours = torch.tensor(list(COLOURS.values()), device=device)
        self.headings = torch.tensor(list(DIRECTIONS.values()), device=device, dtype=torch.float32)
        self.time = torch.arange(FRAMES, device=device).view(1, -1, 1, 1)
        self.axis = torch.arange(SIZE, device=device) + 0.5

    def labels(self, count):
        """Random (colour, shape, direction) rows."""
        return torch.stack([torch.randint(n, (count,), device=self.device) for n in CHOICES], 1)

    def paint(self, labels, opening, anywhere):
        """Clips in [-1, 1] that start with the look of `opening` and reach that of `labels` half way through.

        Those marked `anywhere` may cross an edge and wrap around; the others stay in view.
        """
        count = len(labels)
        radius = 17 + 5 * torch.rand(count, 1, 1, 1, device=self.device)
        heading = self.headings[labels[:, 2]].T.reshape(2, count, 1, 1, 1)
        room = torch.where(anywhere.view(count, 1, 1, 1), SIZE, 76 - 62 * heading.abs())
        middle = SIZE / 2 + room * (torch.rand_like(heading) - 0.5)
        centre = middle + heading * SPEED * (self.time - FRAMES // 2)
        x = (self.axis.view(1, 1, 1, -1) - centre[0] + SIZE / 2) % SIZE - SIZE / 2
        y = (self.axis.view(1, 1, -1, 1) - centre[1] + SIZE / 2) % SIZE - SIZE / 2
        change = (self.time / (FRAMES // 2)).clamp(max=1)
        distance = torch.lerp(
            outline(opening[:, 1], x, y, radius),
            outline(labels[:, 1], x, y, radius),
            change,
        )
        before, after = (self.colours[row[:, 0]].view(count, 3, 1, 1, 1) for row in (opening, labels))
        colour = before + (after - before) * change.unsqueeze(1)
        cover = (0.5 - distance / 1.5).clamp(0, 1).unsqueeze(1)
        return (BACKGROUND + (colour - BACKGROUND) * cover) * 2 - 1


def outline(shape, x, y, radius):
    """Signed distance in pixels from the edge of each row's shape."""
    shape = shape.view(-1, 1, 1, 1)
    circle = (x**2 + y**2).sqrt() - radius
    square = torch.maximum(x.abs(), y.abs()) - 0.88 * radius
    triangle = torch.maximum(0.866 * x.abs() - 0.5 * y, y) - 0.68 * radius
    return torch.where(shape == 0, circle, torch.where(shape == 1, square, triangle))


def caption(colour, shape, direction):
    """Words for a clip.

    Some are empty, for guidance; some omit a fact or hold words that the model lacks.
    """
    if random.random() < 0.1:
        return ""
    words = [
        "a",
        list(COLOURS)[colour],
        SHAPES[shape],
        random.choice(VERBS),
        list(DIRECTIONS)[direction],
    ]
    words = [word for word in words if random.random() > 0.04]
    for _ in range(random.choice([0, 0, 1, 2, 4, 8])):
        words.insert(random.randint(0, len(words)), random.choice([*FILLERS, *["unknown"] * 6]))
    return " ".join(words)
