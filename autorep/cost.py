"""The cost of one call: gradient evaluations, and seconds by stage."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from time import perf_counter
from typing import Literal, get_args

import xarray as xr

from autorep.log import log_compilation_time

type Stage = Literal["compile", "pilot", "sampling", "result"]

STAGES: tuple[Stage, ...] = get_args(Stage.__value__)


class CostTracker:
    """The one mutable accumulator of a call, which is passed explicitly."""

    def __init__(self, *, quiet: bool = True) -> None:
        self.quiet = quiet
        self.gradient_count = 0
        self.is_complete = True  # False if a sampler did not report its warm-up
        self.seconds_by_stage = dict.fromkeys(STAGES, 0.0)

    @contextmanager
    def time_stage(self, stage: Stage) -> Iterator[None]:
        """Add the time inside the block to ``stage``, except for that of nested stages."""
        start_time = self._read_unassigned_time()
        is_logged = stage == "compile" and not self.quiet
        try:
            with log_compilation_time(self.seconds_by_stage[stage]) if is_logged else nullcontext():
                yield
        finally:
            self.seconds_by_stage[stage] += self._read_unassigned_time() - start_time

    def add_leapfrog_steps(self, idata: xr.DataTree) -> None:
        """Count the gradients of a run by ``pm.sample`` that kept its warm-up."""
        for group in ("sample_stats", "warmup_sample_stats"):
            if group in idata.children and "n_steps" in idata[group]:
                self.gradient_count += int(idata[group]["n_steps"].sum())
        if "warmup_sample_stats" not in idata.children:
            self.is_complete &= idata["posterior"].attrs.get("tuning_steps") == 0

    def to_attrs(self) -> dict[str, float]:
        return {
            "gradient_evals": self.gradient_count,
            "gradient_evals_complete": int(self.is_complete),  # netCDF has no bool
            **{f"seconds_{stage}": seconds for stage, seconds in self.seconds_by_stage.items()},
        }

    def _read_unassigned_time(self) -> float:
        return perf_counter() - sum(self.seconds_by_stage.values())
