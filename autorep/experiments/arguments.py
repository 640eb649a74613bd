"""Validation of the arguments that `run`, `study` and `compare` share."""

from collections.abc import Iterable, Mapping
from numbers import Integral, Real
from typing import Any

_LIST_ARGUMENT_BY_KEYWORD = {"method": "methods", "seed": "seeds", "random_seed": "seeds"}


def validate_list[T](argument_name: str, values: Iterable[T]) -> list[T]:
    """Return ``values`` as a non-empty list. A single string is rejected."""
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise TypeError(f"`{argument_name}` must be a list, such as [{values!r}], not {values!r}.")
    if not (items := list(values)):
        raise ValueError(f"`{argument_name}` is empty; it needs one or more values.")
    return items


def validate_seeds(seeds: Iterable[int]) -> list[int]:
    """Return ``seeds`` as a list of Python integers."""
    items = validate_list("seeds", seeds)
    are_valid = all(isinstance(seed, Integral) and int(seed) >= 0 for seed in items)
    if not are_valid or len(set(items)) < len(items):
        raise ValueError(f"`seeds` must be distinct non-negative integers, not {items!r}.")
    return [int(seed) for seed in items]


def validate_shared_kwargs(function_name: str, sample_kwargs: Mapping[str, Any]) -> None:
    """Reject a method or seed for all runs, which would override the one that labels each run."""
    for keyword, list_argument in _LIST_ARGUMENT_BY_KEYWORD.items():
        if keyword in sample_kwargs:
            raise TypeError(
                f"{function_name}() takes a list of `{list_argument}`, "
                f"not {keyword}={sample_kwargs[keyword]!r}."
            )


def validate_time_limit(time_limit: float | None) -> None:
    if time_limit is not None and not (isinstance(time_limit, Real) and time_limit > 0):
        raise ValueError(f"`time_limit` must be a positive number of seconds, not {time_limit!r}.")
