"""The tuning constants of the pilot."""

from collections.abc import Sequence, Set
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

from autorep.options.validation import validate_choice, validate_integer

type Refinement = Literal[
    "locations_in_field",  # the latent field holds means and coefficients, not effects alone
    "hyperparameter_optimization",  # maximize the Laplace approximation before the first round
    "noise_scaling",  # the Hessian follows the likelihood's noise scales
    "marginal_transforms",
    "tail_transforms",
    "outlier_distances",
    "lkj_coordinates",
    "low_rank_correction",
    "exact_normal_integrator",
]

REFINEMENTS: frozenset[Refinement] = frozenset(get_args(Refinement.__value__))


class RoundSettings(NamedTuple):
    """A short run of NUTS. ``max_depth`` is raised for a model of high dimension."""

    tune: int
    draws: int
    max_depth: int


class WarmupSettings(NamedTuple):
    """Defaults of the final run."""

    tune: int
    target_accept: float


@dataclass(frozen=True, kw_only=True)
class PilotConfig:
    """The tuning constants of the pilot, for research use. They may change in any release.

    They affect efficiency only: every configuration samples the same posterior.

    Parameters
    ----------
    round_schedule : sequence of RoundSettings
        The warm-up length, draw count and tree depth of each round of NUTS. A round runs only if
        the one before it exceeded a limit.
    enabled_refinements : set of str
        A subset of `REFINEMENTS`; all by default.
    max_divergence_rate, max_depth_hit_rate, max_autocorrelation : float
        The diagnostic limits of a round. If the last round exceeds one, ``method="auto"``
        compares the conditional transform with simpler methods in trial runs.
    restart_count : int
        The number of new initial points for a chain whose mode has negligible mass.

    The comments in the class describe the other fields.

    Raises
    ------
    TypeError, ValueError
        If ``round_schedule`` or ``enabled_refinements`` has an invalid element.

    Examples
    --------
    >>> import pymc as pm
    >>> import autorep
    >>> from autorep.options import REFINEMENTS, PilotConfig, RoundSettings
    >>> config = PilotConfig(
    ...     round_schedule=[RoundSettings(tune=50, draws=50, max_depth=6)],
    ...     enabled_refinements=REFINEMENTS - {"tail_transforms"},
    ... )
    >>> with pm.Model():
    ...     theta = pm.Normal("theta", 0, pm.HalfNormal("tau", 5), shape=4)
    ...     y = pm.Normal("y", theta, 10, observed=[28, 8, -3, 7])
    ...     idata = autorep.sample(pilot_config=config, random_seed=1, quiet=True)
    """

    # Initialization.
    discrete_sweep_count: int = 60  # of PyMC's compound step, to find typical discrete values
    restart_count: int = 2
    # A chain restarts if its mode's log marginal density is below the highest by more than
    # restart_margin + restart_margin_slope * sqrt(dimension).
    restart_margin: float = 30.0
    restart_margin_slope: float = 3.0
    initial_scale_fraction: float = 0.25  # a hyperparameter's first scale, over its prior scale

    # Rounds of NUTS.
    round_schedule: Sequence[RoundSettings] = (
        RoundSettings(tune=20, draws=20, max_depth=4),
        RoundSettings(tune=40, draws=30, max_depth=5),
        RoundSettings(tune=60, draws=50, max_depth=6),
    )
    max_divergence_rate: float = 0.05
    max_depth_hit_rate: float = 0.25
    max_autocorrelation: float = 0.8  # at lag 1
    stopping_divergence_rate: float = 0.02  # from this rate on, the next round runs
    hessian_draw_count: int = 32  # the draws over which one quadratic approximation is averaged

    # NUTS under the conditional transform. On a standard Normal, steps over 2 are unstable.
    max_step_size: float = 1.5
    near_normal_max_step_size: float = 1.2
    # A distant warm-up draw can reach a region where the model's density is all rounding error,
    # and stay there. `max_step_size` caps only the adaptation, not nutpie's search for a first
    # step size, so the kernel enforces this radius, in approximate posterior standard deviations.
    warmup_radius: float = 50.0

    # Refinements.
    enabled_refinements: Set[Refinement] = REFINEMENTS
    max_marginal_transform_count: int = 64
    # A group within this many standard errors of its mean may still shrink to it with the scale.
    outlier_standard_errors: float = 4.0
    max_field_correction_rank: int = 16
    max_corrected_eigenvalue: float = 0.25  # of the field's Hessian, which is ideally 1
    # A diagonal shift above this fraction of the conditional precision needs a correction.
    max_relative_diagonal_shift: float = 0.5
    max_decorrelated_hyperparameter_count: int = 12
    # NUTS adapts by itself if all eigenvalues of the correlation matrix are above this.
    min_correlation_eigenvalue: float = 0.6

    # Trial runs of other methods.
    trial_tune: int = 80
    trial_draws: int = 60
    trial_depths: Sequence[int] = (6, 8)
    trial_divergence_penalty: float = 20.0  # the cost of a divergence, in draws
    trial_margin: float = 1.5  # by which a simpler method must be better, since trials are noisy
    attainable_ess_per_draw: float = 0.3  # bounds what deeper trees could gain
    # If this round exceeds a limit and the original model mixes well at a small depth, the pilot
    # stops: a longer one could cost more than the whole run.
    early_trial_round: int = 2
    early_trial_depth: int = 5
    early_trial_min_ess_per_draw: float = 0.2

    # Defaults of the final run, by the last round's result.
    default_warmup: WarmupSettings = WarmupSettings(tune=60, target_accept=0.85)
    near_normal_warmup: WarmupSettings = WarmupSettings(tune=60, target_accept=0.9)
    long_trajectory_warmup: WarmupSettings = WarmupSettings(tune=200, target_accept=0.9)
    divergent_warmup: WarmupSettings = WarmupSettings(tune=300, target_accept=0.95)
    long_trajectory_ratio: float = 1.6  # to the step count on independent Normals
    # A density is near Normal if less than this fraction of a gradient's variance is nonlinear.
    max_nonlinear_fraction: float = 0.1
    max_tail_nonlinear_fraction: float = 1 / 3

    def __post_init__(self) -> None:
        for refinement in self.enabled_refinements:
            validate_choice("refinement", refinement, sorted(REFINEMENTS))
        for index, settings in enumerate(self.round_schedule):
            for name, value in zip(RoundSettings._fields, settings, strict=True):
                validate_integer(f"round_schedule[{index}].{name}", value, 1)

    def is_enabled(self, refinement: Refinement) -> bool:
        return refinement in self.enabled_refinements
