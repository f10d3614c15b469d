"""Judges a request by a model's options alone, so that a mistake needn't wait for the model's download.

It refuses only what the card will refuse too.
"""

from farm.spec.card import Options
from farm.spec.request import JobRequest
from farm.spec.resolve import SAMPLING
from farm.spec.values import refused

SET_BY_A_SCHEDULE = ("scheduler", "flow_shift", "timesteps", "sigmas")


def check_before_card(request: JobRequest, options: Options) -> None:
    """Refuse an argument that the options list as `refused`, or that their fixed schedule leaves no room for."""
    if options.runner:  # Its own code decides what the options mean.
        return
    unusable = set(options.refused)
    if schedule := options.sigmas or options.timesteps:
        if request.num_inference_steps not in (None, len(schedule)):
            raise refused("num_inference_steps", f"{request.model} always takes {len(schedule)} steps. Leave it out.")
        unusable.update(SET_BY_A_SCHEDULE)
    given = {name: name for name in SAMPLING if getattr(request, name) not in (None, "")}
    given |= {name: f"params.{name}" for name in request.params}
    for name, param in given.items():
        if name in unusable:
            raise refused(param, f"{request.model} has no use for it. Leave it out.")
