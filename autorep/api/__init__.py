"""The public functions that plan and sample."""

from autorep.api.reparameterization import make_plan, reparameterize, restore
from autorep.api.sampling import sample

__all__ = ["make_plan", "reparameterize", "restore", "sample"]
