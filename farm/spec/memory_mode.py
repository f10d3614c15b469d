"""How sparingly a job is rendered. Running out of memory moves it to the next mode."""

from enum import IntEnum


class MemoryMode(IntEnum):
    NONE = 0
    ALONE = 1
    TILED = 2
    OFFLOADED = 3
