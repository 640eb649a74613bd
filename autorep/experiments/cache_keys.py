"""Digests of the model, data and code that a run depends on. They are equal in every process.

A pickle is unsuitable as a key. It holds counters and random generators that differ between two
builds of one model, and it refers to a function by name without covering its code.
"""

import dis
import functools
import hashlib
import sys
import sysconfig
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
from pymc.logprob.abstract import _logprob
from pymc.model.core import BaseModel
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.op import Op
from pytensor.graph.type import Type
from pytensor.tensor.random.type import RandomType

from autorep.graph.hashing import get_props, hash_graph

_DIGEST_LENGTH = 32
_PICKLE_PROTOCOL = 4
_LIBRARY_DIRECTORIES = [
    Path(__file__).parents[1],
    Path(sysconfig.get_path("stdlib")),
    Path(sysconfig.get_path("purelib")),
]
# Pickling adds `__slotnames__`, and moving a class within its file changes `__firstlineno__`.
_IGNORED_CLASS_ATTRIBUTES = ("__slotnames__", "__firstlineno__")


@dataclass(frozen=True, eq=False)
class _Graph:
    """A component that is hashed by `hash_graph`."""

    inputs: Sequence[Variable]
    outputs: Sequence[Variable]


def compute_cache_key(value: object) -> str:
    """Return a digest that is equal for equal models, data and code.

    Code from an installed library is identified by its name only.
    """
    return _compute_digest(value, ancestor_ids=())


def _compute_digest(value: object, ancestor_ids: tuple[int, ...]) -> str:
    """Hash ``value``. ``ancestor_ids`` identifies the objects that contain it, to detect cycles."""
    if id(value) in ancestor_ids:
        return f"cycle {ancestor_ids.index(id(value))}"
    hash_component = functools.partial(_compute_digest, ancestor_ids=(*ancestor_ids, id(value)))
    if value is None or isinstance(value, str | int | float | complex | np.dtype):
        content = repr(value).encode()
    elif isinstance(value, bytes):
        content = value
    elif isinstance(value, set | frozenset):
        content = " ".join(sorted(map(hash_component, value))).encode()
    elif isinstance(value, _Graph):
        content = hash_graph(value.inputs, value.outputs, hash_component, _get_leaf_data).encode()
    else:
        content = " ".join(map(hash_component, _get_components(value))).encode()
    digest = hashlib.sha256(type(value).__name__.encode() + b":" + content)
    return digest.hexdigest()[:_DIGEST_LENGTH]


def _get_components(value: Any) -> Sequence[object]:
    """Return the objects whose digests determine the digest of ``value``."""
    match value:
        case list() | tuple():
            return value
        case Mapping():
            return list(value.items())
        case np.ndarray() if type(value) is np.ndarray:
            content = value.tolist() if value.dtype.hasobject else value.tobytes()
            return [value.dtype, value.shape, content]
        case pd.DataFrame():
            return [value.columns.tolist(), value.index, *(column for _, column in value.items())]
        case pd.Series() | pd.Index():
            return [value.dtype, value.name, value.to_numpy(), getattr(value, "index", None)]
        case pd.CategoricalDtype():  # the first category is a formula's reference level
            return [value.categories, value.ordered]
        case pd.api.extensions.ExtensionDtype():
            return [str(value)]
        case BaseModel():
            return _get_model_components(value)
        case Variable():
            return [value.name, _Graph([], [value])]
        case Op():
            return _get_op_components(value)
        case Type():
            return get_props(value)
        case FunctionType():
            return _get_function_components(value)
        case CodeType():
            return [value.co_code, value.co_consts, value.co_names, value.co_varnames]
        case ModuleType():
            return [value.__name__]
        case type():
            return _get_class_components(value)
        case property():
            return [value.fget]
    if hasattr(value, "__wrapped__"):
        return [value.__wrapped__]
    return _get_pickle_components(value)


def _get_leaf_data(leaf: Variable) -> object:
    """Return the data of a leaf. The state of a random generator is excluded."""
    if isinstance(leaf, Constant):
        return [leaf.data]
    if isinstance(leaf, SharedVariable) and not isinstance(leaf.type, RandomType):
        return [leaf.get_value(borrow=True)]
    return []


def _get_model_components(model: pm.Model) -> list[object]:
    groups = [model.free_RVs, model.observed_RVs, model.potentials, model.deterministics]
    observed_values = [model.rvs_to_values[rv] for rv in model.observed_RVs]
    return [
        [[variable.name for variable in group] for group in groups],
        [model.rvs_to_transforms[rv] for rv in model.free_RVs],
        [model.rvs_to_initial_values.get(rv) for rv in model.free_RVs],
        model.coords,
        dict(model.named_vars_to_dims),
        model.check_bounds,
        list(model.named_vars),
        _Graph([], [*model.named_vars.values(), *observed_values]),
    ]


def _get_op_components(op: Op) -> list[object]:
    components = [type(op), str(op), get_props(op)]
    if hasattr(op, "fgraph"):
        components += [getattr(op, "info", None), _Graph(op.fgraph.inputs, op.fgraph.outputs)]
    elif not hasattr(op, "__props__"):
        components.append(vars(op))
    # The log density of a CustomDist is registered for the op's class, outside the graph.
    return [*components, _logprob.dispatch(type(op))]


def _get_class_components(cls: type) -> list[object]:
    attributes = {} if _is_library_module(cls.__module__) else vars(cls)
    items = [item for item in attributes.items() if item[0] not in _IGNORED_CLASS_ATTRIBUTES]
    return [cls.__qualname__, cls.__bases__, items]


def _get_pickle_components(value: object) -> list[object]:
    try:
        state = value.__reduce_ex__(_PICKLE_PROTOCOL)
    except TypeError:
        # The repr may hold a memory address, which causes a cache miss but never a stale hit.
        return [repr(value)]
    if isinstance(state, str):
        return [state]
    return [list(item) if isinstance(item, Iterator) else item for item in state]


def _get_function_components(function: FunctionType) -> list[object]:
    closure_values = []
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # the variable is not bound yet
            closure_values.append(cell.cell_contents)
    if _is_library_module(function.__globals__.get("__name__", "")):
        is_nested = "<locals>" in function.__qualname__
        state = closure_values if is_nested else getattr(function, "__wrapped__", None)
        return [function.__module__, function.__qualname__, state]
    return [
        function.__code__,
        function.__defaults__,
        function.__kwdefaults__,
        closure_values,
        _find_referenced_objects(function, closure_values),
    ]


def _find_referenced_objects(function: FunctionType, closure_values: list[object]) -> list[object]:
    """Return the globals, user modules and members of those modules that ``function`` names."""
    namespace = function.__globals__
    code_objects = list(_traverse_code_objects(function.__code__))
    names = sorted({name for code in code_objects for name in code.co_names})
    references = [namespace[name] for name in names if name in namespace]
    for code in code_objects:
        references += _import_user_modules(code, namespace)
    modules = [value for value in references + closure_values if isinstance(value, ModuleType)]
    for module in modules:  # the loop appends submodules, to resolve `package.module.name`
        if not _is_library_module(module.__name__):
            members = [vars(module)[name] for name in names if name in vars(module)]
            references += members
            modules += [
                member
                for member in members
                if isinstance(member, ModuleType) and member not in modules
            ]
    return references


def _traverse_code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _traverse_code_objects(constant)


def _import_user_modules(code: CodeType, namespace: dict[str, Any]) -> Iterator[ModuleType]:
    """Import and yield the user modules that ``code`` imports. Libraries are not imported."""
    instructions = [item for item in dis.get_instructions(code) if item.opname != "EXTENDED_ARG"]
    # The two instructions before IMPORT_NAME load its `level` and `fromlist` arguments.
    for level, fromlist, instruction in zip(
        instructions, instructions[1:], instructions[2:], strict=False
    ):
        if instruction.opname == "IMPORT_NAME":
            name = instruction.argval
            # Either the run raises the same error, or the module exists only on the workers.
            with suppress(Exception):
                if level.argval or not _is_library_module(name.partition(".")[0]):
                    yield __import__(name, namespace, None, fromlist.argval, level.argval)


@functools.cache
def _is_library_module(module_name: str) -> bool:
    """Return whether the module is part of autorep, the standard library or site-packages."""
    if module_name in sys.modules:
        path = getattr(sys.modules[module_name], "__file__", None)
    else:
        spec = find_spec(module_name.partition(".")[0]) if module_name else None
        path = spec.origin if spec and spec.has_location else None
    if module_name == "__main__" or path is None:
        return module_name in sys.builtin_module_names
    return any(Path(path).is_relative_to(directory) for directory in _LIBRARY_DIRECTORIES)
