"""Shows the newest picture of a render in progress. It runs on a thread of its own, so a slow store delays only it."""

from queue import SimpleQueue

import numpy as np
import structlog
from PIL import Image

from farm.server.jobs import checkpoints
from farm.spec.errors import FarmError, LeaseLost
from farm_worker.media.pictures import encode_picture
from farm_worker.supervisor.attempt.transfers import Transfers
from farm_worker.workspace import Workspace

LONGEST_SIDE = 1024
JPEG_QUALITY = 80

log = structlog.get_logger()


def show_newest(transfers: Transfers, workspace: Workspace, numbers: SimpleQueue[int | None]) -> None:
    """Publish the previews whose numbers arrive, until None does. One that has a newer behind it is skipped."""
    while (number := numbers.get()) is not None:
        try:
            if numbers.empty():
                _show(transfers, workspace, number)
            workspace.preview(number).unlink()
        except LeaseLost:
            transfers.abandon()
            return
        except (FarmError, OSError) as error:
            transfers.abandon()
            if workspace.path.exists():  # or else the attempt has just ended
                log.warning("preview_dropped", attempt=workspace.path.name, cause=str(error))


def _show(transfers: Transfers, workspace: Workspace, number: int) -> None:
    raw = workspace.preview(number)
    pixels = np.load(raw)
    picture = Image.fromarray(pixels.reshape(pixels.shape[-3:]))
    picture.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
    path = raw.with_suffix(".jpg")
    path.write_bytes(encode_picture(picture, "jpeg", quality=JPEG_QUALITY))
    preview = transfers.upload(path, "preview", 0, {}, "image/jpeg")
    transfers.write(checkpoints.replace_preview, preview)
    path.unlink()
