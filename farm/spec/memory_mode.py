"""How sparingly a job is rendered. Running out of memory moves it one rung up."""

from enum import IntEnum


class MemoryMode(IntEnum):
    NONE = 0
    ALONE = 1
    TILED = 2
    OFFLOADED = 3
