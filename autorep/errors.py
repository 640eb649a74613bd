"""The exception classes. Each derives from ValueError or PyMC's SamplingError."""

from pymc.exceptions import SamplingError


class CompilationError(ValueError):
    """The model has no gradient, or draws random numbers inside its density."""


class MemoryBudgetError(ValueError):
    """The conditional transform would exceed its memory budget."""


class PilotError(SamplingError):
    """The pilot computed an unusable value, such as a gradient that is not finite."""


class InitializationError(SamplingError):
    """No point near the initial values has a finite density and gradient."""


class UnreachableRegionError(SamplingError):
    """The transform fails in a region where the model's own density is not negligible."""
