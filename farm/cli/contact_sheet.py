"""Draws renders side by side in one picture. Importing it takes Pillow."""

from collections.abc import Mapping
from pathlib import Path

from PIL import Image, ImageDraw, ImageOps

from farm.cli.measuring import frames

FRAMES = 5
FRAME_BOX = (384, 384)
PICTURE_BOX = (640, 640)
GAP = 8
LABEL_HEIGHT = 24

Tile = tuple[str, Image.Image]
"""A label and its picture."""


def save(renders: Mapping[str, Path], path: Path) -> None:
    """Give each video a row of evenly spaced frames. Pictures share one row."""
    rows = [_tiles(label, render) for label, render in renders.items()]
    if all(len(row) == 1 for row in rows):
        rows = [[tile for row in rows for tile in row]]
    _, first = rows[0][0]
    cell_width = first.width + GAP
    cell_height = first.height + LABEL_HEIGHT + GAP
    sheet = Image.new("RGB", (GAP + cell_width * len(rows[0]), cell_height * len(rows)), "white")
    pen = ImageDraw.Draw(sheet)
    for row_number, row in enumerate(rows):
        for column_number, (label, picture) in enumerate(row):
            left = GAP + column_number * cell_width
            top = row_number * cell_height
            pen.text((left, top + 3), label, fill="black", font_size=15)
            sheet.paste(picture, (left, top + LABEL_HEIGHT))
    sheet.save(path, "PNG")


def _tiles(label: str, render: Path) -> list[Tile]:
    count = sum(1 for _ in frames(render))
    chosen = {round(step * (count - 1) / (FRAMES - 1)) for step in range(FRAMES)}
    tiles = []
    for number, file in enumerate(frames(render)):
        if number in chosen:
            picture = ImageOps.contain(Image.open(file).convert("RGB"), FRAME_BOX if count > 1 else PICTURE_BOX)
            tiles.append((f"{label}, frame {number + 1}" if count > 1 else label, picture))
    return tiles
