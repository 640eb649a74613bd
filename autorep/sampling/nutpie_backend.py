"""The final run with nutpie, directly on a transformed density."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from time import perf_counter

import numpy as np
import xarray as xr
from pymc.exceptions import SamplingError
from threadpoolctl import threadpool_limits

from autorep.compilation.transformed_density import TransformedDensity
from autorep.compilation.workspace import Workspace
from autorep.graph.traversal import Tensor
from autorep.options import RunOptions
from autorep.sampling.nutpie_chains import (
    Chain,
    ChainSettings,
    ChainStatistics,
    run_chains,
    translate_nuts_options,
)
from autorep.sampling.progress import show_progress_bars
from autorep.sampling.reachability import check_reachability
from autorep.sampling.trace import SAMPLE_DIMS, Draws, create_datatree


@dataclass(frozen=True)
class NutsDefaults:
    """The settings that apply unless the user gives others. None leaves nutpie's default."""

    tune: int = 400  # as in nutpie
    target_accept: float | None = None
    max_step_size: float | None = None
    use_exact_normal_integrator: bool = False
    warmup_radius: float = math.inf

    def create_settings(self, options: RunOptions) -> ChainSettings:
        defaults = {
            "target_accept": self.target_accept,
            "max_step_size": self.max_step_size,
            "exact_normal_trajectory": self.use_exact_normal_integrator,
        }
        nuts_options = {name: value for name, value in defaults.items() if value}
        return ChainSettings(
            tune=self.tune if options.tune is None else options.tune,
            draws=options.draws,
            cores=options.cores,
            nutpie_options=translate_nuts_options(nuts_options | dict(options.nuts_options)),
            warmup_radius=self.warmup_radius,
        )


class _DrawBuffer:
    """The model's variables at each draw. Chains write to disjoint rows, from their own threads."""

    def __init__(
        self,
        target: TransformedDensity,
        variables: Mapping[str, Tensor],
        options: RunOptions,
        settings: ChainSettings,
    ) -> None:
        parameterization = target.parameterization
        free_variables = parameterization.graph.free_variables
        unconstrained = [each.value for each in free_variables if options.include_transformed]
        self._names = list(variables)
        self._outputs = [*variables.values(), *unconstrained, parameterization.log_jacobian]
        self._function = target.density.compile_expressions(self._outputs)
        # pm.sample returns the unconstrained warm-up even if it discards the rest.
        self._stores_warmup = not options.discard_tuned_samples or options.include_transformed
        self._shape = (
            options.chains,
            settings.draws + self._stores_warmup * settings.warmup_length,
        )
        self._buffer = np.empty(math.prod(self._shape) * self._function.output_size)
        self._transform_log_jacobians = np.empty(self._shape)

    def write_chain(self, chain: Chain, workspace: Workspace) -> tuple[int, ChainStatistics]:
        """Store a chain's draws. Returns its index and statistics, which frees its positions."""
        first_draw = 0 if self._stores_warmup else chain.statistics.warmup_count
        address = self._buffer.ctypes.data
        row_count = math.prod(self._shape)
        for draw, position in enumerate(chain.positions[first_draw:]):
            self._transform_log_jacobians[chain.index, draw] = workspace.apply_forward(position)
            row = chain.index * self._shape[1] + draw
            if not self._function.write_outputs(workspace.point_address, address, row, row_count):
                raise SamplingError(
                    "A Deterministic raised an error, or changed its shape, "
                    f"at draw {draw} of chain {chain.index}."
                )
        return chain.index, chain.statistics

    def read_draws(self, statistics_by_chain: Mapping[int, ChainStatistics]) -> Draws:
        """Return the largest set of chains of one length. Without an interrupt, these are views."""
        chain_indices, draw_count = _select_common_length(
            {index: each.draw_count for index, each in statistics_by_chain.items()}
        )
        chains = [statistics_by_chain[index] for index in chain_indices]
        warmup_count = chains[0].warmup_count
        stored_warmup_count = warmup_count * self._stores_warmup
        selection = (
            slice(None) if len(chains) == self._shape[0] else chain_indices,
            slice(stored_warmup_count + draw_count),
        )
        buffers = self._function.split_outputs(self._buffer, *self._shape)
        *arrays, log_jacobian = (
            values[selection].astype(output.dtype, copy=False)
            for output, values in zip(self._outputs, buffers, strict=True)
        )
        stored_draws = slice(warmup_count - stored_warmup_count, warmup_count + draw_count)
        statistics = {
            name: np.stack([chain.arrays[name][stored_draws] for chain in chains])
            for name in chains[0].arrays
            if name not in SAMPLE_DIMS
        }
        statistics["logp"] -= self._transform_log_jacobians[selection] + log_jacobian
        return Draws(
            variables=dict(zip(self._names, arrays, strict=False)),
            unconstrained_values=arrays[len(self._names) :],
            statistics=statistics,
            statistic_dims=chains[0].dims,
            warmup_count=warmup_count,
            stored_warmup_count=stored_warmup_count,
            settings_json=chains[0].settings_json,
        )


def sample_with_nutpie(
    target: TransformedDensity,
    initial_points: Sequence[np.ndarray],
    defaults: NutsDefaults,
    variables: Mapping[str, Tensor],
    options: RunOptions,
    rng: np.random.Generator,
) -> xr.DataTree:
    """Sample ``target`` and return ``variables`` at each draw; after Ctrl-C, at those so far.

    Raises `UnreachableRegionError` if the transform hid a part of the posterior from the chains.
    """
    settings = defaults.create_settings(options)
    buffer = _DrawBuffer(target, variables, options, settings)  # compiles, so before the bars start
    with (
        show_progress_bars(options, settings.warmup_length) as report_progress,
        threadpool_limits(_get_blas_thread_count(options), "blas"),
    ):
        start_time = perf_counter()
        with target.density.cost.time_stage("sampling"):
            results = run_chains(
                target,
                [target.compute_initial_position(point) for point in initial_points],
                settings,
                rng,
                buffer.write_chain,
                report_progress=report_progress,
                keep_interrupted=True,
            )
        seconds = perf_counter() - start_time
        check_reachability(target, [step for _, each in results for step in each.failed_steps])
    return create_datatree(
        buffer.read_draws(dict(results)),
        target.parameterization.graph,
        seconds,
        keep_warmup=not options.discard_tuned_samples,
    )


def _get_blas_thread_count(options: RunOptions) -> int | None:
    if options.blas_cores is None:
        return None
    if options.blas_cores == "auto":
        return 1
    return max(1, int(options.blas_cores) // (options.cores or options.chains))


def _select_common_length(draw_counts: Mapping[int, int]) -> tuple[list[int], int]:
    """Return the chains and the length that keep the most draws of an interrupted run."""
    candidates = [
        ([index for index, draw_count in draw_counts.items() if draw_count >= length], length)
        for length in draw_counts.values()
        if length
    ]
    if not candidates:
        raise KeyboardInterrupt("Interrupted before the first draw.")
    return max(candidates, key=lambda candidate: len(candidate[0]) * candidate[1])
