"""Compilation of a graph to a C function that the kernel can call.

Every subgraph that does not depend on the inputs is evaluated once by NumPy and passed by address,
so the code depends only on the structure of the model. New data need no compilation, and a later
process loads the code from disk before PyTensor differentiates or rewrites anything.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.pytensorf import rewrite_pregrad
from pytensor.compile.aliasing import add_supervisor_to_fgraph
from pytensor.compile.mode import get_mode
from pytensor.gradient import NullTypeGradError
from pytensor.graph.basic import clone
from pytensor.graph.fg import FunctionGraph
from pytensor.tensor.random.type import RandomType

from autorep.compilation.codegen import build_argument_table, generate_buffer_function
from autorep.compilation.folding import DataGraph, fold_data, has_data_arithmetic, stabilize_graph
from autorep.compilation.lru_cache import LRUCache
from autorep.compilation.native import CachedCFunc
from autorep.compilation.vectorization import is_repetitive, vectorize_repeated_nodes
from autorep.errors import CompilationError
from autorep.graph.evaluation import Evaluator
from autorep.graph.hashing import hash_graph_structure
from autorep.graph.traversal import Tensor, traverse_postorder
from autorep.numba_cache import verify_cache_entries

# Part of every cache key. Increment it when a change to this module, codegen.py or native.py makes
# the code in users' disk caches invalid.
_CODE_VERSION = 7
_function_cache = LRUCache[CachedCFunc](max_size=64)


class _FunctionSpec(NamedTuple):
    """Everything about a function that determines its generated code."""

    inputs: list[Tensor]
    data: list[Tensor]  # placeholders for the arrays that are passed by address
    outputs: list[Tensor]
    differentiate: bool
    check_bounds: bool


class CompiledFunction:
    """A graph as a C function on flat float64 buffers.

    ``function(input_address, output_address, row, row_count, table_address)`` returns 0 on
    success. Each output occupies ``row_count`` times its size in the output buffer, and the call
    writes its ``row``.

    With ``differentiate``, the inputs are followed by a weight for each element of the outputs,
    and the outputs by the gradient of their weighted sum. With ``check_bounds``, an invalid
    distribution parameter gives a log density of -inf; without it, the checks are removed.
    """

    def __init__(
        self,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        evaluator: Evaluator,
        *,
        differentiate: bool = False,
        check_bounds: bool = True,
    ) -> None:
        if any(isinstance(variable.type, RandomType) for variable in traverse_postorder(outputs)):
            raise CompilationError("it draws random numbers while its density is evaluated")
        self.output_shapes = [evaluator.infer_shape(variable) for variable in outputs]
        argument_shapes = [evaluator.infer_shape(variable) for variable in inputs]
        result_shapes = self.output_shapes
        graph, is_vectorized = _prepare_graph(inputs, outputs, evaluator)
        if is_vectorized:
            argument_shapes = [(_count_elements(argument_shapes),)]
            result_shapes = [(_count_elements(result_shapes),)]
        # The arrays that the C function reads and writes, including weights and gradients.
        self._argument_shapes = argument_shapes + (result_shapes if differentiate else [])
        self._result_shapes = result_shapes + (argument_shapes if differentiate else [])
        self.input_size = _count_elements(self._argument_shapes)
        self.output_size = _count_elements(self._result_shapes)
        self._data_arrays = [
            np.array(value, placeholder.dtype, order="C")
            for placeholder, value in graph.data.items()
        ]
        self._spec = _FunctionSpec(
            graph.inputs, list(graph.data), graph.outputs, differentiate, check_bounds
        )
        self._link_function()

    def __getstate__(self) -> dict[str, Any]:
        # These attributes hold memory addresses, which are invalid in another process.
        excluded = ("function", "table", "table_address", "_ctypes_function")
        return {name: value for name, value in vars(self).items() if name not in excluded}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._link_function()

    def __call__(self, inputs: np.ndarray) -> np.ndarray:
        """Return the flat outputs at one point. All are NaN if the graph raises an error."""
        inputs = np.ascontiguousarray(inputs, float)
        if inputs.size != self.input_size:
            raise ValueError(f"`inputs` has {inputs.size} elements, expected {self.input_size}.")
        outputs = np.empty(self.output_size)
        if not self.write_outputs(inputs.ctypes.data, outputs.ctypes.data, 0, 1):
            outputs[:] = np.nan
        return outputs

    def write_outputs(
        self, input_address: int, output_address: int, row: int, row_count: int
    ) -> bool:
        """Evaluate one point into ``row`` of the output buffer. Return whether it succeeded."""
        status = self._ctypes_function(
            input_address, output_address, row, row_count, self.table_address
        )
        return status == 0

    def split_outputs(self, buffer: np.ndarray, *batch_shape: int) -> list[np.ndarray]:
        """Return a view of each output in a ``buffer`` of ``prod(batch_shape)`` rows."""
        offsets = np.cumsum([math.prod(shape) for shape in self.output_shapes], dtype=int)
        if len(self._result_shapes) == 1:  # a vectorized graph concatenates its outputs in each row
            arrays = np.split(buffer.reshape(*batch_shape, self.output_size), offsets, axis=-1)
        else:
            arrays = np.split(buffer, math.prod(batch_shape) * offsets)
        return [
            array.reshape(batch_shape + shape)
            for array, shape in zip(arrays, self.output_shapes, strict=False)
        ]

    def _link_function(self) -> None:
        """Compile or load the code, and bind it to the data arrays of this process."""
        self.function = _get_or_compile_function(self._spec)
        self._ctypes_function = self.function.ctypes
        self.table = build_argument_table(
            self._argument_shapes, self._data_arrays, self._result_shapes
        )
        self.table_address = self.table.ctypes.data


def _count_elements(shapes: Sequence[tuple[int, ...]]) -> int:
    return sum(map(math.prod, shapes))


def _prepare_graph(
    inputs: Sequence[Tensor], outputs: Sequence[Tensor], evaluator: Evaluator
) -> tuple[DataGraph, bool]:
    """Stabilize, vectorize and fold the graph, in that order. Also return if it was vectorized."""
    graph = fold_data(inputs, outputs, evaluator, keep_arithmetic=True)
    should_vectorize = is_repetitive(graph.inputs, graph.outputs)
    if not (should_vectorize or has_data_arithmetic(graph)):
        return graph, False
    graph = stabilize_graph(graph)
    input_values = dict(zip(graph.inputs, map(evaluator.evaluate, inputs), strict=True))
    evaluator = Evaluator(input_values | graph.data)
    if should_vectorize and (
        vectors := vectorize_repeated_nodes(graph.inputs, graph.outputs, evaluator)
    ):
        input_vector, output_vector = vectors
        return fold_data([input_vector], [output_vector], evaluator), True
    return fold_data(graph.inputs, graph.outputs, evaluator), False


def _get_or_compile_function(spec: _FunctionSpec) -> CachedCFunc:
    """Return the function from the in-memory cache or the disk cache, or compile it."""
    config = pytensor.config
    key = hash_graph_structure(
        spec.inputs + spec.data,
        spec.outputs,
        (len(spec.inputs), spec.differentiate, spec.check_bounds),
        (config.floatX, config.numba__fastmath, config.optimizer, config.optimizer_excluding),
        (pm.__version__, pytensor.__version__, _CODE_VERSION),
    )

    def create_function() -> CachedCFunc:
        disk_key = key if config.numba__cache else None
        with verify_cache_entries():
            return CachedCFunc(partial(_convert_to_numba, spec), disk_key)

    return _function_cache.get_or_create(key, create_function)


def _convert_to_numba(spec: _FunctionSpec) -> tuple[Callable[..., int], bool]:
    """Differentiate and rewrite as PyMC does. Return a Numba function, and if it is cacheable."""
    from pytensor.link.numba.dispatch.basic import numba_funcify_and_cache_key  # slow to import

    inputs, outputs = _add_gradients(spec) if spec.differentiate else (spec.inputs, spec.outputs)
    fgraph = FunctionGraph(inputs + spec.data, outputs, clone=True)
    add_supervisor_to_fgraph(fgraph, list(map(pytensor.In, fgraph.inputs)), accept_inplace=True)
    if spec.check_bounds:
        check_rewrite = "local_check_parameter_to_ninf_switch"
    else:
        check_rewrite = "local_remove_check_parameter"
    # The excluded rewrite would scatter a gradient twice: once for an effect, once for its mean.
    mode = get_mode("NUMBA").including(check_rewrite).excluding("local_add_of_sparse_write")
    mode.optimizer.rewrite(fgraph)
    function, pytensor_key = numba_funcify_and_cache_key(fgraph)
    return generate_buffer_function(function.py_func, inputs, spec.data), pytensor_key is not None


def _add_gradients(spec: _FunctionSpec) -> tuple[list[Tensor], list[Tensor]]:
    """Return the inputs followed by the weights, and the outputs followed by the gradients."""
    weights = [pt.tensor(dtype="float64", shape=output.type.shape) for output in spec.outputs]
    _, outputs = clone(spec.inputs + spec.data, spec.outputs, copy_inputs=False)
    outputs = list(rewrite_pregrad(outputs))
    terms = [(output * weight).sum() for output, weight in zip(outputs, weights, strict=True)]
    try:
        gradients = pt.grad(pt.add(*terms), spec.inputs, disconnected_inputs="ignore")
    except (NullTypeGradError, NotImplementedError) as error:
        raise CompilationError("one of its operations has no gradient") from error
    return spec.inputs + weights, outputs + gradients
