"""A request as its job's row holds it."""

from farm.spec.request import JobRequest

FIRST_FIELDS = {
    "model", "prompt", "negative_prompt", "scenes", "width", "height", "num_frames", "seconds", "fps",
    "num_inference_steps", "guidance_scale", "seed", "n", "generator_device", "format", "crf", "name", "inputs",
    "params", "quality", "priority", "deadline_seconds", "metadata", "webhook",
}  # fmt: skip
LATER_DEFAULTS = {
    name: field.get_default(call_default_factory=True)
    for name, field in JobRequest.model_fields.items()
    if name not in FIRST_FIELDS
}


def stored(request: JobRequest) -> str:
    """Encode a request, less the newer fields that it doesn't use: during an upgrade, older workers refuse those."""
    unused = {name for name, default in LATER_DEFAULTS.items() if getattr(request, name) == default}
    return request.model_dump_json(exclude=unused)
