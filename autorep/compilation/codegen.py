"""Generation of a Numba function that evaluates a PyTensor graph on flat buffers.

The function's arguments are ``(input_address, output_address, row, row_count, table_address)``.
Shapes and data addresses are read from the table, so the code does not depend on them.
"""

import ast
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np
from pytensor.link.numba.cache import compile_numba_function_src

from autorep.graph.traversal import Tensor
from autorep.transforms.kernel import as_pointer

_FLOAT64_BYTES = 8
# The underscores avoid collisions with the names in the code that PyTensor generates.
_PARAMETERS = "_input_address, _output_address, _row, _row_count, _table_address"


def build_argument_table(
    input_shapes: Sequence[tuple[int, ...]],
    data_arrays: Sequence[np.ndarray],
    output_shapes: Sequence[tuple[int, ...]],
) -> np.ndarray:
    """Return the table that a function from `generate_buffer_function` reads.

    It holds the byte offset and shape of each input, the address and shape of each data array,
    and the element offset and size of each output.
    """
    table = []
    offset = 0
    for shape in input_shapes:
        table += [_FLOAT64_BYTES * offset, *shape]
        offset += math.prod(shape)
    for array in data_arrays:
        table += [array.ctypes.data, *array.shape]
    offset = 0
    for shape in output_shapes:
        table += [offset, math.prod(shape)]
        offset += math.prod(shape)
    return np.array(table, np.int64)


def generate_buffer_function(
    graph_function: Any, inputs: list[Tensor], data: list[Tensor]
) -> Callable[..., int]:
    """Rewrite PyTensor's generated ``graph_function`` to read from and write to buffers.

    The result returns 0 on success. It contains a copy of the body and does not call
    ``graph_function``, since Numba limits the number of arguments.
    """
    (definition,) = ast.parse(graph_function.__source__).body
    assert isinstance(definition, ast.FunctionDef)
    *body, return_statement = definition.body
    assert isinstance(return_statement, ast.Return)
    assert isinstance(return_statement.value, ast.Tuple)
    table_indices = itertools.count()

    def format_next_entry() -> str:
        return f"_table[{next(table_indices)}]"

    lines = []
    arguments = zip(definition.args.args, inputs + data, strict=True)
    for index, (argument, variable) in enumerate(arguments):
        base = "_input_address + " if index < len(inputs) else ""
        pointer = f"_as_pointer({base}{format_next_entry()})"
        shape = "".join(f"{format_next_entry()}, " for _ in range(variable.ndim))
        dtype = variable.dtype.replace("bool", "bool_")
        lines.append(f"{argument.arg} = _carray({pointer}, ({shape}), _np.{dtype})")
    lines += [*map(ast.unparse, body), "_status = 0"]
    for output in return_statement.value.elts:
        target = f"_output_address, {format_next_entry()}, {format_next_entry()}, _row, _row_count"
        lines.append(f"_status |= _store_output({target}, {ast.unparse(output)})")
    source = "\n    ".join(
        [
            f"def evaluate_graph({_PARAMETERS}):",
            f"_table = _carray(_as_pointer(_table_address), {next(table_indices)}, _np.int64)",
            *lines,
            "return _status",
        ]
    )
    namespace = graph_function.__globals__ | {
        "_carray": numba.carray,
        "_as_pointer": as_pointer,
        "_store_output": _store_output,
        "_np": np,
    }
    function = compile_numba_function_src(source, "evaluate_graph", namespace)
    # If inlined, an exception would skip assignments and leave null arrays for the caller to free.
    return numba.njit(function, inline="never", no_cpython_wrapper=True, no_cfunc_wrapper=True)


@numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True)
def _store_output(
    output_address: int, offset: int, size: int, row: int, row_count: int, result: Any
) -> int:
    """Write ``result`` to its row. Return 1 if it does not have ``size`` elements, else 0."""
    values = np.asarray(result)
    if values.size != size:
        return 1
    address = output_address + _FLOAT64_BYTES * (offset * row_count + row * size)
    destination = numba.carray(as_pointer(address), size, np.float64)
    if values.ndim == 0:  # Numba's `flat` yields nothing for some 0-d arrays
        destination[0] = values.item()
    else:
        for index, value in enumerate(values.flat):
            destination[index] = value
    return 0
