"""Run chains of nutpie's NUTS on a transformed density. The only user of nutpie's private API."""

import json
import math
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import numpy as np
import nutpie
import pyarrow
from nutpie.compile_pymc import CompiledPyMCModel
from pymc.exceptions import SamplingError

from autorep.compilation.transformed_density import TransformedDensity
from autorep.compilation.workspace import Workspace
from autorep.sampling.reachability import FailedStep
from autorep.transforms import kernel

type ProgressCallback = Callable[[int, nutpie.ChainProgress], None]  # takes the chain's index

_POLL_SECONDS = 0.1
# The jitter of an initial position grows by this scale with each attempt, up to the last multiple.
_JITTER_SCALE = 1e-3
_MAX_JITTER_MULTIPLE = 10
# nutpie records these only on request. Each is keyed by the option that enables it.
_OPTIONAL_STATISTICS = {
    "store_gradient": ("gradient",),
    "store_unconstrained": ("unconstrained_draw",),
    "store_mass_matrix": ("mass_matrix_inv", "mass_matrix_eigvals", "mass_matrix_stds"),
    "store_divergences": (
        "divergence_start",
        "divergence_end",
        "divergence_momentum",
        "divergence_start_gradient",
    ),
    "store_transformed": ("transformed_position", "transformed_gradient", "transformation_mu"),
}


@dataclass(frozen=True)
class ChainSettings:
    tune: int
    draws: int
    cores: int | None = None
    nutpie_options: Mapping[str, Any] = field(default_factory=dict)
    warmup_radius: float = math.inf  # the most that one warm-up draw may move any coordinate

    @property
    def warmup_length(self) -> int:
        return max(self.tune, 1)  # nutpie panics at 0


@dataclass(frozen=True, eq=False)
class ChainStatistics:
    """They include the warm-up. An interrupted chain is shorter than requested."""

    arrays: dict[str, np.ndarray]
    dims: dict[str, tuple[str, ...]]  # of each array, after the draw
    settings_json: str  # nutpie's own settings
    failed_steps: list[FailedStep]

    @property
    def warmup_count(self) -> int:
        return int(self.arrays["tuning"].sum())

    @property
    def draw_count(self) -> int:
        return len(self.arrays["tuning"]) - self.warmup_count

    def get_after_warmup(self, name: str) -> np.ndarray:
        return self.arrays[name][self.warmup_count :]


@dataclass(frozen=True, eq=False)
class Chain:
    index: int
    positions: np.ndarray  # including the warm-up
    statistics: ChainStatistics


def translate_nuts_options(nuts_options: Mapping[str, Any]) -> dict[str, Any]:
    """Return PyMC's NUTS options under nutpie's names. Raises ValueError for an invalid one."""
    options = {
        "maxdepth" if name == "max_treedepth" else name: value
        for name, value in nuts_options.items()
    }
    constructors = nutpie._lib.PyNutsSettings
    is_low_rank = options.get("adaptation") == "low_rank"
    create_settings = constructors.LowRank if is_low_rank else constructors.Diag
    for name, value in options.items():
        if name != "adaptation":
            try:
                create_settings(0).update({name: value})
            except (AttributeError, TypeError, ValueError, OverflowError) as error:
                raise ValueError(
                    f"nutpie rejects the option {name}={value!r} in `nuts`: {error}"
                ) from None
    return options


def run_chains[T](
    target: TransformedDensity,
    initial_positions: Sequence[np.ndarray],
    settings: ChainSettings,
    rng: np.random.Generator,
    process_chain: Callable[[Chain, Workspace], T],
    *,
    report_progress: ProgressCallback | None = None,
    keep_interrupted: bool = False,
) -> list[T]:
    """Run a chain from each position, and return the results of ``process_chain`` in its thread.

    Each chain is a sampler of its own, since nutpie cannot assign initial positions to chains.
    On Ctrl-C, ``keep_interrupted`` processes the chains that have started; otherwise it is raised.
    """
    chain_count = len(initial_positions)
    seeds = rng.integers(2**62, size=chain_count).tolist()
    stop_event = threading.Event()
    workspaces = [Workspace(target.table) for _ in initial_positions]

    def run_and_process(index: int) -> list[T]:
        if stop_event.is_set():
            return []
        workspace = workspaces[index]
        callback = (lambda chains: report_progress(index, chains[0])) if report_progress else None
        sampler = _start_sampler(
            workspace, initial_positions[index], seeds[index], settings, callback
        )
        chain = _collect_chain(index, sampler, workspace, settings, stop_event)
        return [] if chain is None else [process_chain(chain, workspace)]

    cores = settings.cores or os.process_cpu_count() or 1
    with ThreadPoolExecutor(min(chain_count, cores)) as pool:
        futures: list[Future[list[T]]] = []
        try:
            futures.extend(pool.submit(run_and_process, index) for index in range(chain_count))
            while wait(futures, _POLL_SECONDS).not_done:
                for future in futures:
                    if future.done():
                        future.result()  # raises a chain's exception without waiting for the rest
        except BaseException as error:
            stop_event.set()
            if not (keep_interrupted and isinstance(error, KeyboardInterrupt)):
                raise
    target.density.cost.gradient_count += sum(each.evaluation_count for each in workspaces)
    return [result for future in futures for result in future.result()]


def _start_sampler(
    workspace: Workspace,
    initial_position: np.ndarray,
    seed: int,
    settings: ChainSettings,
    progress_callback: Callable | None,
) -> Any:
    """Return nutpie's background sampler for one chain."""
    size = len(initial_position)
    candidates = _generate_initial_positions(workspace, initial_position, seed)
    workspace.limit_warmup(initial_position, settings.tune, settings.warmup_radius)
    model = CompiledPyMCModel(
        dims={},
        compiled_logp_func=kernel.compile_kernel().compute_log_density,
        compiled_expand_func=kernel.compile_kernel().store_draw,
        initial_point_func=lambda _: next(candidates),
        shared_data={},
        shared_var_keys={},
        user_data=workspace.user_data,
        n_expanded=size,
        shape_info=(["position"], [slice(0, size)], [(size,)]),
        logp_func=None,
        expand_func=None,
        _n_dim=size,
        _shapes={"position": (size,)},
        _coords={},
    )
    return nutpie.sample(
        model,
        draws=settings.draws,
        tune=settings.warmup_length,
        chains=1,
        cores=1,
        seed=seed,
        blocking=False,
        return_raw_trace=True,
        progress_bar=False,
        progress_callback=progress_callback,
        **settings.nutpie_options,
    )


def _wait_for_trace(sampler: Any, stop_event: threading.Event) -> Any:
    trace = None
    while trace is None:
        try:
            trace = sampler.abort() if stop_event.is_set() else sampler.wait(timeout=_POLL_SECONDS)
        except TimeoutError:
            continue
        except BaseException as error:  # a Rust panic is no Exception, and cannot be imported
            if isinstance(error, RuntimeError) or type(error).__name__ == "PanicException":
                cause = str(error).partition("\n")[0]
                raise SamplingError(f"nutpie could not run a chain: {cause}") from None
            raise
    return trace


def _collect_chain(
    index: int,
    sampler: Any,
    workspace: Workspace,
    settings: ChainSettings,
    stop_event: threading.Event,
) -> Chain | None:
    """Wait for ``sampler`` and read its trace; None if it was stopped before its first draw."""
    draw_batches, statistic_batches = _wait_for_trace(sampler, stop_event).get_arrow_trace()
    if not draw_batches or draw_batches[0].num_rows == 0:
        return None
    positions, _ = _read_column(draw_batches[0], "position")
    omitted_names = {
        name
        for option, names in _OPTIONAL_STATISTICS.items()
        if not settings.nutpie_options.get(option)
        for name in names
    }
    arrays = {}
    dims = {}
    for name in statistic_batches[0].column_names:
        if name not in omitted_names:
            arrays[name], dims[name] = _read_column(statistic_batches[0], name)
    settings_json = json.dumps(sampler._settings.as_dict())
    failed_steps = _select_failed_steps(workspace, positions, arrays)
    return Chain(index, positions, ChainStatistics(arrays, dims, settings_json, failed_steps))


def _select_failed_steps(
    workspace: Workspace, positions: np.ndarray, statistics: Mapping[str, np.ndarray]
) -> list[FailedStep]:
    """Return the recorded failures that began at a draw with a typical log density."""
    log_densities = statistics["logp"]
    minimum = log_densities[~statistics["tuning"]].min(initial=np.inf)
    return [
        FailedStep(positions[draw_count - 1].copy(), position)
        for draw_count, position in workspace.get_failures()
        if 0 < draw_count <= len(positions) and log_densities[draw_count - 1] >= minimum
    ]


def _generate_initial_positions(
    workspace: Workspace, position: np.ndarray, seed: int
) -> Iterator[np.ndarray]:
    """Yield ``position``, then jittered copies. A zero gradient would give no mass matrix."""
    if np.all(workspace.compute_log_density(position)[1] != kernel.ZERO_GRADIENT_SUBSTITUTE):
        yield position
    for attempt in count(1):
        noise = np.random.default_rng([seed, attempt]).normal(size=len(position))
        yield position + min(attempt, _MAX_JITTER_MULTIPLE) * _JITTER_SCALE * noise


def _read_column(batch: Any, name: str) -> tuple[np.ndarray, tuple[str, ...]]:
    """Return a column with a row for each draw, and its dims. A missing row is NaN, 0 or ""."""
    source = batch.column(name)
    dims, shape = (source.field.metadata.get(key, b"").decode() for key in (b"dims", b"shape"))
    row_shape = [int(length) for length in shape.split(",") if length]
    column = pyarrow.array(source)
    valid_rows = column.drop_null()
    values = (valid_rows.flatten() if row_shape else valid_rows).to_numpy(zero_copy_only=False)
    values = values.reshape(len(valid_rows), *row_shape)
    if column.null_count:
        fill_value = {"f": np.nan, "O": ""}.get(values.dtype.kind, 0)
        padded = np.full((len(column), *row_shape), fill_value, values.dtype)
        padded[column.is_valid().to_numpy(zero_copy_only=False)] = values
        values = padded
    return values, tuple(filter(None, dims.split(",")))
