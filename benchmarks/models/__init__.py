"""The benchmark's models, each defined in a centered and a non-centered form."""

from benchmarks.models import families, multilevel, structured
from benchmarks.models.case import Case

MODELS: dict[str, Case] = {
    case.name: case
    for module in (multilevel, families, structured)
    for case in vars(module).values()
    if isinstance(case, Case)
}

__all__ = ["MODELS", "Case"]
