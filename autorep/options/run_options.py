"""The options of the sampler."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, get_args

from autorep.options.validation import validate_choice, validate_integer

if TYPE_CHECKING:
    from rich.theme import Theme

type Initvals = Mapping[Any, Any] | Sequence[Mapping[Any, Any] | None] | None
type NutsSampler = Literal["nutpie", "pymc", "numpyro", "blackjax"]

_PYMC_NUTS_ARGUMENTS = (
    "init",
    "n_init",
    "jitter_max_retries",
    "callback",
    "mp_ctx",
    "keep_warning_stat",
)
_FORWARDED_ARGUMENTS = (*_PYMC_NUTS_ARGUMENTS, "backend", "compile_kwargs")
_REJECTION_REASONS = {
    "step": "a step method is built on the original variables; use reparameterize and pm.sample",
    "trace": "a trace backend would store autorep's coordinates; use reparameterize and pm.sample",
    "return_inferencedata": "the result is always a DataTree",
}
_PYMC_DEFAULTS = {
    "init": "auto",
    "return_inferencedata": True,
    "keep_warning_stat": False,
    "backend": "numba",
}


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """The arguments of `autorep.sample` that configure the pilot's chains and the final run."""

    draws: int = 1000
    tune: int | None = None
    chains: int = 4
    cores: int | None = None
    blas_cores: int | Literal["auto"] | None = "auto"
    initvals: Initvals = None
    nuts_sampler: NutsSampler | None = None
    nuts_options: Mapping[str, Any] = field(default_factory=dict)
    pymc_kwargs: Mapping[str, Any] = field(default_factory=dict)  # forwarded to pm.sample
    discard_tuned_samples: bool = True
    include_transformed: bool = False
    log_likelihood: bool | Sequence[str] = False
    progressbar: bool | str = True
    progressbar_theme: Theme | None = None
    quiet: bool = False

    def __post_init__(self) -> None:
        validate_integer("draws", self.draws, 1)
        if self.tune is not None:
            validate_integer("tune", self.tune, 0)
        validate_integer("chains", self.chains, 1)
        if self.cores is not None:
            validate_integer("cores", self.cores, 1)
        if self.blas_cores not in (None, "auto"):
            validate_integer("blas_cores", self.blas_cores, 1)
        validate_choice("nuts_sampler", self.nuts_sampler, (None, *get_args(NutsSampler.__value__)))
        for name in self.pymc_kwargs:
            if name in _PYMC_NUTS_ARGUMENTS and self.nuts_sampler != "pymc":
                raise ValueError(
                    f"`{name}` needs nuts_sampler='pymc', not nuts_sampler={self.nuts_sampler!r}."
                )

    @property
    def uses_jax(self) -> bool:
        from pymc.pytensorf import resolve_backend_compile_kwargs
        from pytensor.compile.mode import get_mode
        from pytensor.link.jax.linker import JAXLinker

        if self.nuts_sampler in ("numpyro", "blackjax"):
            return True
        compile_kwargs = self.pymc_kwargs.get("compile_kwargs", {})
        backend = self.pymc_kwargs.get("backend")
        mode = resolve_backend_compile_kwargs(backend, compile_kwargs).get("mode")
        return compile_kwargs.get("backend") == "jax" or (
            mode is not None and isinstance(get_mode(mode).linker, JAXLinker)
        )


def select_pymc_kwargs(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return the non-default arguments that only ``pm.sample`` implements; reject all others."""
    for name in kwargs:
        if name not in _FORWARDED_ARGUMENTS and name not in _REJECTION_REASONS:
            raise TypeError(
                f"sample() got an unknown argument {name!r}. Options of NUTS go in nuts={{...}}."
            )
    selected = {
        name: value
        for name, value in kwargs.items()
        if value is not None and value != _PYMC_DEFAULTS.get(name)
    }
    for name in selected:
        if name in _REJECTION_REASONS:
            raise ValueError(f"`{name}` cannot be used: {_REJECTION_REASONS[name]}.")
    return selected


def merge_nuts_options(
    nuts: Mapping[str, Any] | None, target_accept: float | None
) -> dict[str, Any]:
    options = dict(nuts or {})
    if target_accept is not None:
        if "target_accept" in options:
            raise ValueError(
                f"`target_accept` is given twice: as {target_accept} and, in `nuts`, as "
                f"{options['target_accept']}."
            )
        options["target_accept"] = target_accept
    if "target_accept" in options and not 0 < options["target_accept"] < 1:
        raise ValueError(
            f"`target_accept` must be between 0 and 1, not {options['target_accept']}."
        )
    return options


def parse_idata_kwargs(idata_kwargs: Mapping[str, Any] | None) -> tuple[bool | Sequence[str], bool]:
    """Return the values of ``log_likelihood`` and ``include_transformed``."""
    remaining = dict(idata_kwargs or {})
    log_likelihood = remaining.pop("log_likelihood", False)
    include_transformed = remaining.pop("include_transformed", False)
    if remaining:
        raise ValueError(
            f"`idata_kwargs` takes log_likelihood and include_transformed, not {list(remaining)}."
        )
    return log_likelihood, include_transformed
