"""Loads, describes and calls diffusers pipelines."""

import logging

# Warnings that no operator can act on. Most come as diffusers is imported, so they are filtered
# here, before that.
NOISE = {
    "torchao": "Failed to load",
    "torchao.kernel.intmm": "Detected no triton",
    "torch.utils._pytree": "is an Enum subclass",
    "diffusers.quantizers.torchao.torchao_quantizer": "Unable to import `torchao` Tensor objects",
    "transformers.utils.import_utils": "requires torchvision (not installed); falling back",
    "diffusers.models.modeling_utils": "should be kept in float32: []",  # twice for each SDXL picture
}
for name in NOISE:
    logging.getLogger(name).addFilter(lambda record: NOISE[record.name] not in record.getMessage())
