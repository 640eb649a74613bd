"""A Numba C function that gives identical results whether it is compiled or loaded from disk.

This module subclasses private Numba classes.
"""

from collections.abc import Callable
from typing import Any

import numba
from llvmlite.binding import Linkage
from numba.core.caching import NullCache
from numba.core.ccallback import CFunc
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler, CompileResult
from pytensor.link.numba.cache import compile_numba_function_src

_ENTRY_POINT_NAME = "call_graph"
_ENTRY_POINT_SOURCE = f"""
def {_ENTRY_POINT_NAME}(input_address, output_address, row, row_count, table_address):
    try:
        return evaluate_graph(input_address, output_address, row, row_count, table_address)
    except Exception:
        return 1
"""
_ENTRY_POINT_SIGNATURE = ((numba.int64,) * 5, numba.int64)

# Returns the Numba function to wrap, and whether it may be stored on disk.
type FunctionBuilder = Callable[[], tuple[Callable[..., int], bool]]


class CachedCFunc(CFunc):
    """A C function that calls ``build_function`` only if ``cache_key`` is not in the disk cache.

    It returns 1 if the wrapped function raises. A ``cache_key`` of None disables the disk cache.
    """

    def __init__(self, build_function: FunctionBuilder, cache_key: str | None) -> None:
        self._namespace: dict[str, Any] = {}
        self._build_function: FunctionBuilder | None = build_function
        entry_point = compile_numba_function_src(
            _ENTRY_POINT_SOURCE, _ENTRY_POINT_NAME, self._namespace, cache_key=cache_key
        )
        entry_point.__module__ = __name__
        super().__init__(entry_point, _ENTRY_POINT_SIGNATURE, {}, {}, _PrivateLinkageCompiler)
        if cache_key:
            self.enable_caching()
        self.compile()
        self._build_function = None  # release the graph

    def _compile_uncached(self) -> CompileResult:
        assert self._build_function is not None
        self._namespace["evaluate_graph"], is_cacheable = self._build_function()
        if not is_cacheable:
            self._cache = NullCache()
        return super()._compile_uncached()  # type: ignore[misc]


class _PrivateLinkageLibrary(JITCodeLibrary):
    """A library that calls its own copy of each linked function.

    By default it would call any copy that the process has loaded. The copies round differently,
    so one seed would give different draws in the compiling process and in a later one.
    """

    def _optimize_final_module(self) -> None:
        for function in self._final_module.functions:
            if function.linkage == Linkage.linkonce_odr:
                # With `internal`, the loader would bind other libraries' calls to it by name.
                function.linkage = Linkage.private
        super()._optimize_final_module()  # type: ignore[misc]


class _PrivateLinkageCompiler(Compiler):
    def __init__(
        self, typing_context: Any, target_context: Any, _default_library: Any, *args: Any
    ) -> None:
        library = _PrivateLinkageLibrary(target_context.codegen(), _ENTRY_POINT_NAME)
        library.enable_object_caching()
        super().__init__(typing_context, target_context, library, *args)
