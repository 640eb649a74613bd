"""PyMC code that defines an effect in the centered, non-centered or a mixed form.

A plan can come from a file, so its names enter the code only as string literals, or as
identifiers that are validated here.
"""

import keyword
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import pymc as pm
from pymc.distributions.timeseries import RandomWalkRV
from pytensor.tensor import TensorVariable

from autorep.effects.detection import Effect, Hierarchy
from autorep.effects.scale_factors import CholeskyFactor, ComposedFactor, is_diagonal
from autorep.graph.traversal import get_op
from autorep.plan.effect_plan import EffectDefinition, EffectPlan, Form


@dataclass(frozen=True)
class _Code:
    """``raw = pm.family(name, arguments)``, and the effect as an ``expression`` of ``raw``.

    ``setup`` precedes both. ``{length}`` in it and in ``arguments`` is the length of the last axis.
    """

    family: str
    arguments: str
    expression: str = "raw"
    setup: str = ""
    imports: str = ""


@dataclass(frozen=True)
class _Template:
    """The code of each form, and a description of the ``inputs`` that the user defines."""

    inputs: str
    forms: dict[Form, _Code]


def _create_elementwise_template(family: str, arguments: str, inputs: str) -> _Template:
    """``arguments`` has the fields ``{scale}`` and, if the family has a location, ``{loc}``."""
    expression = "loc + scale * raw" if "{loc}" in arguments else "scale * raw"
    mixed_arguments = arguments.format(
        loc="pm.math.where(centered, loc, 0)", scale="pm.math.where(centered, scale, 1)"
    )
    return _Template(
        inputs,
        {
            "centered": _Code(family, arguments.format(loc="loc", scale="scale")),
            "noncentered": _Code(family, arguments.format(loc=0, scale=1), expression),
            "mixed": _Code(family, mixed_arguments, f"pm.math.where(centered, raw, {expression})"),
        },
    )


def _create_log_normal_template() -> _Template:
    normal = _create_elementwise_template("Normal", "mu={loc}, sigma={scale}", "")
    forms = {
        form: _Code(code.family, code.arguments, f"pm.math.exp({code.expression})")
        for form, code in normal.forms.items()
    }
    forms["centered"] = _Code("LogNormal", "mu=loc, sigma=scale")
    return _Template("loc, scale: the mean and standard deviation of the effect's log", forms)


def _create_multivariate_template(family: str, shape_argument: str, inputs: str) -> _Template:
    """In the mixed form, ``raw`` holds the centered elements, and ``z`` for the others."""
    identity = "np.eye({length})"
    mixed_setup = (
        "raw_loc = pm.math.where(centered, loc, 0)\n"
        f"raw_chol = pm.math.where(centered[..., None], chol, {identity})"
    )
    z = "solve_triangular(raw_chol, (raw - raw_loc)[..., None], lower=True)"
    standard = _Code("Normal", "mu=0, sigma=1", "loc + (chol @ raw[..., None])[..., 0]")
    if shape_argument:
        standard = _Code(family, f"{shape_argument}mu=0, chol={identity}", standard.expression)
    return _Template(
        inputs,
        {
            "centered": _Code(family, f"{shape_argument}mu=loc, chol=chol"),
            "noncentered": standard,
            "mixed": _Code(
                family,
                f"{shape_argument}mu=raw_loc, chol=raw_chol",
                f"loc + (chol @ {z})[..., 0]",
                mixed_setup,
                imports="from pytensor.tensor.linalg import solve_triangular\n",
            ),
        },
    )


_LOC_AND_SCALE = "loc, scale: the location and scale of the effect's prior"
_SCALE = "scale: the scale of the effect's prior"
_LOC_AND_CHOL = "loc, chol: the location and the Cholesky factor of each vector's prior"
_NU = "; nu: its degrees of freedom"
_ELEMENTWISE_FAMILIES = {
    "Normal": ("mu={loc}, sigma={scale}", _LOC_AND_SCALE),
    "StudentT": ("nu=nu, mu={loc}, sigma={scale}", _LOC_AND_SCALE + _NU),
    "Cauchy": ("alpha={loc}, beta={scale}", _LOC_AND_SCALE),
    "Laplace": ("mu={loc}, b={scale}", _LOC_AND_SCALE),
    "Logistic": ("mu={loc}, s={scale}", _LOC_AND_SCALE),
    "Gumbel": ("mu={loc}, beta={scale}", _LOC_AND_SCALE),
    "Moyal": ("mu={loc}, sigma={scale}", _LOC_AND_SCALE),
    "SkewNormal": ("alpha=skew, mu={loc}, sigma={scale}", f"{_LOC_AND_SCALE}; skew: its alpha"),
    "HalfNormal": ("sigma={scale}", _SCALE),
    "HalfCauchy": ("beta={scale}", _SCALE),
    "HalfStudentT": ("nu=nu, sigma={scale}", _SCALE + _NU),
    "Exponential": ("scale={scale}", _SCALE),
}
TEMPLATES: dict[str, _Template] = {
    **{
        family: _create_elementwise_template(family, *fields)
        for family, fields in _ELEMENTWISE_FAMILIES.items()
    },
    "LogNormal": _create_log_normal_template(),
    "MvNormal": _create_multivariate_template("MvNormal", "", _LOC_AND_CHOL),
    "MvStudentT": _create_multivariate_template("MvStudentT", "nu=nu, ", _LOC_AND_CHOL + _NU),
    "ZeroSumNormal": _Template(
        _SCALE,
        {
            "centered": _Code("ZeroSumNormal", "sigma=scale"),
            "noncentered": _Code("ZeroSumNormal", "sigma=1", "scale * raw"),
        },
    ),
    "GaussianRandomWalk": _Template(
        "loc, scale: the mean and scale of a step; init_loc, init_scale: those of the first value",
        {
            "centered": _Code(
                "GaussianRandomWalk",
                "mu=loc, sigma=scale, init_dist=pm.Normal.dist(init_loc, init_scale)",
            ),
            "noncentered": _Code(
                "Normal",
                "mu=0, sigma=1",
                "(loc + scale * raw)[0].set(init_loc + init_scale * raw[0]).cumsum()",
            ),
        },
    ),
}
_FAMILY_BY_OP_TYPE = {
    getattr(pm, family).rv_type: family for family in TEMPLATES if family != "GaussianRandomWalk"
}
# Every name that the code reads or assigns, other than the effect's.
_RESERVED_IDENTIFIERS = frozenset(
    {
        "pm",
        "np",
        "solve_triangular",
        "plan",
        "summary",
        "values",
        "counts",
        "centered",
        "raw",
        "raw_loc",
    }
    | {"raw_chol", "loc", "scale", "chol", "nu", "skew", "init_loc", "init_scale", "__debug__"}
)
_MAX_LINE_LENGTH = 100


def describe_effect(
    effect: Effect, hierarchy: Hierarchy, dims: Collection[str | None]
) -> EffectDefinition:
    """Return what `format_effect_code` needs to know about how the model defines ``effect``."""
    prior = effect.prior
    form: Form = "centered"
    if effect.manual_scale is not None or effect.mean is not prior.loc:
        has_parents = hierarchy.graph.find_parents(prior.loc, *prior.factor.parameters)
        form = "mixed" if has_parents else "noncentered"
    # The templates do not accept the labeled tensors of `pymc.dims`.
    is_tensor = isinstance(hierarchy.graph.model[effect.variable.name], TensorVariable)
    family, is_transposed = _match_template(effect) if is_tensor else ("", False)
    return EffectDefinition(
        family=family,
        form=form,
        raw_name=effect.variable.name,
        dims=tuple(map(str, dims)) if all(isinstance(dim, str) for dim in dims) else (),
        is_transposed=is_transposed,
    )


def format_effect_code(
    effect: EffectPlan,
    definition: EffectDefinition,
    form: Form,
    mask_code: str,
    free_variable_names: Collection[str],
) -> str:
    """Return the statements that replace the model's definition of ``effect``."""
    template = TEMPLATES[definition.family]
    code = template.forms[form]
    name, raw_name = _choose_names(effect, definition, free_variable_names)
    is_identifier = name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
    identifier = name if is_identifier and name not in _RESERVED_IDENTIFIERS else "effect"
    order = slice(None, None, -1 if definition.is_transposed else 1)
    raw_size = _format_size_arguments(effect, definition.dims, order)
    length = effect.count.shape[order][-1] if effect.labels else 1
    arguments = code.arguments.format(length=length)

    lines = [code.imports, f"# {template.inputs}"]
    if _is_unnamed(effect, definition):
        lines.append(
            f"# Use {identifier} instead of {definition.raw_name!r} with its scale and loc."
        )
    lines.append(mask_code)
    if definition.is_transposed and mask_code:
        lines.append("centered = np.atleast_2d(centered).T")
    lines.append(code.setup.format(length=length))
    if code.expression == "raw" and not definition.is_transposed:
        lines.append(_format_call(identifier, code.family, repr(name), arguments, *raw_size))
    else:
        expression = code.expression
        if definition.is_transposed:
            expression = f"({expression}).T"
        dims = [f"dims={_format_dims(definition.dims)}"] if definition.dims else []
        lines.append(_format_call("raw", code.family, repr(raw_name), arguments, *raw_size))
        lines.append(_format_call(identifier, "Deterministic", repr(name), expression, *dims))
    return "\n".join(filter(None, lines))


def _match_template(effect: Effect) -> tuple[str, bool]:
    """Return the key in `TEMPLATES`, or "", and whether the effect's vectors are its columns."""
    op_type = type(get_op(effect.variable.distribution))
    if op_type is RandomWalkRV:
        is_normal = effect.prior.standard_log_density is not None
        is_supported = is_normal and effect.manual_scale is None and len(effect.variable.shape) == 1
        return "GaussianRandomWalk" if is_supported else "", False
    family = _FAMILY_BY_OP_TYPE.get(op_type, "")
    if is_diagonal(effect.factor):
        return {"MvNormal": "Normal", "MvStudentT": ""}.get(family, family), False
    factor = effect.factor
    factors = (factor.outer, factor.inner) if isinstance(factor, ComposedFactor) else (factor,)
    cholesky_axes = [each.axis for each in factors if isinstance(each, CholeskyFactor)]
    if family == "ZeroSumNormal" and effect.basis.summed_axis_count == 1:
        axis = -1
    elif family in ("Normal", "MvNormal", "MvStudentT") and cholesky_axes:
        family = "MvNormal" if family == "Normal" else family
        axis = cholesky_axes[0]
    else:
        return "", False
    # The named effect can be a rearrangement of its free variable.
    vector_indices = np.unravel_index(effect.element_indices, effect.variable.shape)[axis]
    length = effect.variable.shape[axis]
    for is_transposed, indices in ((False, vector_indices), (True, vector_indices.T)):
        if indices.shape[-1:] == (length,) and (indices == np.arange(length)).all():
            return ("", False) if is_transposed and indices.ndim > 2 else (family, is_transposed)
    return "", False


def _is_unnamed(effect: EffectPlan, definition: EffectDefinition) -> bool:
    """Whether the model scales a raw variable, and has no Deterministic for the result."""
    return effect.variable == definition.raw_name and definition.form != "centered"


def _choose_names(
    effect: EffectPlan, definition: EffectDefinition, free_variable_names: Collection[str]
) -> tuple[str, str]:
    """Return the names of the effect and its raw variable, without the prefix of a sub-model."""

    def find_unused_name(name: str) -> str:
        while name in free_variable_names and name != definition.raw_name:
            name += "_"
        return name

    name = effect.variable
    if _is_unnamed(effect, definition):
        name = find_unused_name(f"{name}_effect")
    return name.rpartition("::")[2], find_unused_name(f"{name}_raw").rpartition("::")[2]


def _format_size_arguments(effect: EffectPlan, dims: tuple[str, ...], order: slice) -> list[str]:
    # A dim without coords may get its length from this variable.
    has_coords = all(labels != tuple(range(len(labels))) for labels in effect.labels)
    arguments = [f"dims={_format_dims(dims[order])}"] if dims else []
    if effect.labels and not (dims and has_coords):
        arguments.insert(0, f"shape={effect.count.shape[order]}")
    return arguments


def _format_dims(dims: tuple[str, ...]) -> str:
    return repr(dims[0] if len(dims) == 1 else dims)


def _format_call(target: str, function: str, *arguments: str) -> str:
    line = f"{target} = pm.{function}({', '.join(arguments)})"
    if len(line) <= _MAX_LINE_LENGTH:
        return line
    return "\n".join([f"{target} = pm.{function}(", *(f"    {each}," for each in arguments), ")"])
