"""The time of one gradient under the conditional transform, and in the original model."""

import time

import numba
import numpy as np
import nutpie

import autorep
from autorep.api.planning import reuse_plan_deterministically
from autorep.compilation.workspace import Workspace
from autorep.transforms.kernel import call_address, compile_kernel
from benchmarks.models import MODELS

NESTED_MODELS = ("radon", "contraception", "pastes", "grouseticks", "chem97")
_BATCH_COUNT = 20
_CALLS_PER_BATCH = 500


def time_gradient(model_name: str) -> dict[str, float]:
    """Return the microseconds per call of nutpie's C callback, in the fastest batch.

    Batches alternate between the two functions, so that machine load affects both equally.
    """
    model = MODELS[model_name].build_model("centered")
    plan = autorep.make_plan(model, random_seed=1, quiet=True)
    state = reuse_plan_deterministically(model, plan).pilot_state
    original = nutpie.compile_pymc_model(model)
    point = state.chain_points[0]
    values = state.target.parameterization.compute_values(point)
    callbacks = {
        "gradient_us": (
            compile_kernel().compute_log_density,
            Workspace(state.target.table),
            state.target.apply_inverse(point),
        ),
        "plain_gradient_us": (
            original.compiled_logp_func,
            original,
            np.concatenate([value.ravel() for value in values]),
        ),
    }
    min_microseconds = dict.fromkeys(callbacks, np.inf)
    for _ in range(_BATCH_COUNT):
        for column, (function, owner, position) in callbacks.items():
            start_time = time.perf_counter()
            has_failed = _call_repeatedly(function.address, owner.user_data.ctypes.data, position)
            microseconds = (time.perf_counter() - start_time) / _CALLS_PER_BATCH * 1e6
            min_microseconds[column] = min(min_microseconds[column], microseconds)
            if has_failed:
                raise RuntimeError(
                    f"{column}: the log density of {model_name!r} failed at the pilot's point."
                )
    return min_microseconds


@numba.njit
def _call_repeatedly(function_address: int, user_data_address: int, position: np.ndarray) -> bool:
    """Return whether any call failed."""
    value = np.zeros(1)
    gradient = np.zeros_like(position)
    position_address = np.int64(position.ctypes.data)
    gradient_address = np.int64(gradient.ctypes.data)
    value_address = np.int64(value.ctypes.data)
    status = 0
    for _ in range(_CALLS_PER_BATCH):
        status |= call_address(
            function_address,
            len(position),
            position_address,
            gradient_address,
            value_address,
            user_data_address,
        )
    # Reading both arrays here also keeps Numba from freeing them before the loop.
    return status != 0 or not (np.isfinite(value[0]) and np.isfinite(gradient[0]))
