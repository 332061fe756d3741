"""Which resources are devices that the DCGM exporter reports on."""

import re

from queueledger.domain.quantities import Resources

GPU_PATTERN = (
    r"nvidia\.com/(gpu|gpu\.shared|mig-[a-z0-9.+-]+)"
    r"|deviceclass/(gpu|mig)\.nvidia\.com"
    r"|volcano\.sh/vgpu-number"
)
"""Python and PostgreSQL read it alike."""

_GPU = re.compile(GPU_PATTERN)


def gpus_among(resources: Resources) -> Resources:
    return {name: amount for name, amount in resources.items() if amount and _GPU.fullmatch(name)}
