"""Validation of single arguments."""

from collections.abc import Sequence
from numbers import Integral
from typing import TYPE_CHECKING, Any

import numpy as np

from autorep.bambi_support import build_pymc_model, is_bambi_model

if TYPE_CHECKING:
    import pymc as pm

type RandomSeed = int | Sequence[int] | np.random.SeedSequence | np.random.Generator | None


def validate_choice(name: str, value: object, choices: Sequence[str | None]) -> None:
    if not isinstance(value, str | None) or value not in choices:
        raise ValueError(
            f"Unknown {name} {value!r}. Choose one of {', '.join(map(repr, choices))}."
        )


def validate_integer(name: str, value: object, minimum: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral):
        is_model = _is_pymc_model(value) or is_bambi_model(value)
        hint = " Pass a model as `model=`." if is_model else ""
        raise TypeError(f"`{name}` must be an integer, not {type(value).__name__}.{hint}")
    if int(value) < minimum:
        raise ValueError(f"`{name}` must be at least {minimum}, not {value}.")


def validate_type(name: str, value: object, expected: type, *, hint: str = "") -> None:
    if not isinstance(value, expected):
        raise TypeError(
            f"`{name}` must be a {expected.__name__}, not {type(value).__name__}.{hint}"
        )


def create_generator(random_seed: RandomSeed) -> np.random.Generator:
    """Return a new generator. One that is passed in advances, so that two calls differ."""
    try:
        return np.random.default_rng(np.random.default_rng(random_seed).integers(2**62, size=4))
    except (TypeError, ValueError) as error:
        raise type(error)(f"`random_seed` cannot be {random_seed!r}: {error}") from None


def resolve_model(model: Any) -> pm.Model:
    """Return the root PyMC model of a PyMC or Bambi model; for None, that of the context."""
    import pymc as pm

    if is_bambi_model(model):
        return build_pymc_model(model)
    if model is None:
        model = pm.Model.get_context(error_if_none=False)
        if model is None:
            raise TypeError(
                "There is no model: call autorep inside `with model:`, or pass `model=`."
            )
    if not _is_pymc_model(model):
        raise TypeError(f"`model` must be a PyMC or Bambi model, not {type(model).__name__}.")
    return model.root


def _is_pymc_model(value: object) -> bool:
    from pymc.model.core import BaseModel

    return isinstance(value, BaseModel)
