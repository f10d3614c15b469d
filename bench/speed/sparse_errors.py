"""What sparse attention's check gives the 72 trained heads of DINOv2, and how far off they really are. On a CPU.

./run python -m bench.speed.sparse_errors PHOTO ...
"""

import sys

from PIL import Image

from farm_worker.speed.sparse.check import BOUND
from farm_worker.speed.sparse.layout import Grid
from tests.support.trained_attention import outcomes, trained_heads

SIDE = 64


def main():
    for path in sys.argv[1:]:
        found = outcomes(*trained_heads(Image.open(path), SIDE), Grid(1, SIDE, SIDE))
        print(
            f"{path}: {int((found.densities < 1).sum())} heads passed; density {found.densities.mean():.2f}; "
            f"mean error {found.true_errors.mean():.3f}, estimated as {found.estimated_errors.mean():.3f}; "
            f"the worst is {found.true_errors.max() / BOUND:.2f} times the bound",
            flush=True,
        )


if __name__ == "__main__":
    main()
