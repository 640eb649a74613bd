// Built by paper/build.py, which writes findings.json and the figures beside a copy of this file.
#let findings = json("findings.json")

#set document(title: "autorep: automatic reparameterization of hierarchical models")
#set page(paper: "a4", margin: (x: 2.5cm, y: 2.5cm), numbering: "1")
#set text(font: "New Computer Modern", size: 10pt, lang: "en")
#set par(justify: true)
#set heading(numbering: "1.1")
#set math.equation(numbering: "(1)")
#show heading: set block(above: 1.4em, below: 0.9em)
#show figure.caption: it => pad(x: 1em, align(left, text(size: 9pt, it)))
#show figure.where(kind: table): set figure.caption(position: top)
#show figure: set block(above: 1.5em, below: 1.5em)

// `text-columns` are aligned left, and `group-header` is a row of titles above the header.
#let results-table(rows, caption, text-columns: (0,), group-header: (), ..placement) = figure(
  {
    set text(size: 8.5pt)
    set par(justify: false)
    table(
      columns: rows.first().len(),
      align: (x, _) => if x in text-columns { left } else { right },
      stroke: none,
      inset: (x: 5pt, y: 2.6pt),
      table.hline(),
      table.header(..group-header, ..rows.first()),
      table.hline(stroke: 0.4pt),
      ..rows.slice(1).flatten(),
      table.hline(),
    )
  },
  caption: caption,
  ..placement,
)
#let span-columns(columns, title) = table.cell(colspan: columns, align: right, emph(title))

#align(center, text(size: 16pt)[autorep: automatic reparameterization \ of hierarchical models])

#pad(x: 2.5em, y: 1em, text(size: 9.5pt)[
  *Abstract.* autorep reads a hierarchical PyMC model as it was written, measures its posterior in a
  short pilot, and samples it in coordinates that standardize all effects given their scales. The
  change of coordinates is exact. On #findings.benchmark.model_count models of real data it gives
  #findings.benchmark.mean.per_gradient times the effective draws per gradient of the best manual
  parameterization, and #findings.benchmark.mean.per_second times those per second, as geometric means with
  the pilot counted. We check it by simulation-based calibration, measure what each part is worth,
  and say where it does not help.
])

= Introduction

A hierarchical model can be written centered, $theta_j tilde cal(N)(mu, tau^2)$, or non-centered,
$theta_j = mu + tau z_j$ with $z_j tilde cal(N)(0, 1)$. The posterior is the same, but a sampler
that moves in these coordinates sees two different shapes. Where the data say little about group
$j$, the centered form has a funnel between $theta_j$ and $tau$. Where they say much, the
non-centered form has one between $z_j$ and $tau$. Hamiltonian Monte Carlo with one step size then
diverges or crawls. Real data have groups of both kinds, and the usual remedy is to fit, read the
diagnostics, rewrite the model and fit again @betancourt.

autorep does this for a PyMC model as the user wrote it. It finds the hierarchical effects in the
model's graph, measures the posterior in a short pilot, builds a change of coordinates, runs
nutpie's No-U-Turn sampler (NUTS) in them, and returns draws of the user's own variables.

*What came before.* None of the central ideas is ours. #cite(<papaspiliopoulos>, form: "prose") set
out when centering and non-centering work, and describe partially non-centered forms for Gibbs
samplers. #cite(<gorinova>, form: "prose") automate non-centering in a probabilistic programming
language, and search a continuous family of parameterizations by variational inference (VIP); our
elementwise transform is a family of that kind. #cite(<kleppe>, form: "prose") reparameterizes
hierarchical models so that their scaling is close to constant, with an explicit bijection that
exploits sparsity. #cite(<tan>, form: "prose") applies an affine transform to the local variables, from a
Gaussian approximation of their posterior given the global ones, to improve variational inference.
#cite(<osmundsen>, form: "prose") use an importance density as a transport map for Hamiltonian
Monte Carlo. Our conditional transform is theirs in spirit.

*What is added here* is that nobody derives the transform for the model at hand. The effects, their prior
precision and the sparsity come from the graph, and the likelihood's Hessian from finite differences of
the compiled gradient. One sparse kernel serves every model. Around it stand a few corrections
(@refinements), and a measurement of what each is worth.

= Method

== Effects and informativeness

Every effect is brought to the form $theta = m + S z$, whichever way it was written. The location
$m$ and the scale $S$ (diagonal, a Cholesky factor, or the inverse of a banded matrix) depend on
other variables, and $z$ has a standard density. We call $u = S z$ the _deviation_. A positive or
bounded effect is treated on its unconstrained scale.

Take one group, with prior $cal(N)(mu, tau^2)$ and a log likelihood close to
$-h (theta - hat(theta))^2 \/ 2$. Given $mu$ and $tau$, its posterior is Normal, with
$
  "mean" = mu + lambda (hat(theta) - mu), quad "sd" = tau sqrt(1 - lambda), quad
  lambda = I / (1 + I), quad I = tau^2 h.
$ <one-group>
The _informativeness_ $I$ is the data's precision over the prior's, and has no units. In a nested
model a child with scale $tau_c$ passes only $1 \/ (tau_c^2 + 1 \/ h_c)$ up to its parent's $h$. By
@one-group, $partial "mean" \/ partial mu = partial log "sd" \/ partial log tau = 1 - lambda$. The
centered form suits $lambda = 1$, where the group ignores its parents, and the non-centered form
suits $lambda = 0$, where it follows them fully.

== The elementwise transform

To follow the parents by just that much, sample $eta_j$ with
$
  theta_j = m + (tau \/ s_0)^(1 - lambda_j) (s_0 eta_j - lambda_j (m - m_0)),
$ <elementwise>
where $s_0$ and $m_0$ are the pilot's typical scale and location. The log Jacobian is
$sum_j (1 - lambda_j) log(tau \/ s_0) + log s_0$. The method `partial` takes $lambda_j$ from
@one-group at the pilot's median $tau$. The method `threshold` rounds it: a group is centered if
$I_j > 1$, or, by choice, if it has over 25 observations. For a multivariate effect, @elementwise
is applied to each component given those before it.

A fixed $lambda_j$ is right at one value of $tau$ only, and it leaves the ridge between an intercept
and its group effects. The conditional transform removes both limits.

== The conditional transform

Split the variables in two. The _latent field_ $x$ holds the deviations and the variables that act as
locations: population means, regression coefficients and cutpoints. The rest, $phi.alt$, holds the
scales, correlations and shapes. No effect's scale may depend on the latent field, so an effect that is
the scale of another stays in $phi.alt$, under the elementwise transform. Write the log posterior as
$
  log pi(phi.alt, x) = log p(u | phi.alt) + r(x, phi.alt),
$
the effects' priors and the rest. Replace the first term by a Normal with precision $Q(phi.alt)$ and
linear term $q(phi.alt)$, and the second by a quadratic whose parts scale with $phi.alt$:
$
  r(x, phi.alt) approx c(phi.alt) + sum_k s_k (phi.alt) (b_k^top x - 1/2 x^top H_k x), quad
  s_0 = 1, quad log s_k = a_k^top (phi.alt - phi.alt_0).
$ <quadratic>
The factors $s_k$ let the Hessian follow an unknown noise scale: for Normal data,
$s_1 prop sigma^(-2)$. Completing the square gives $x | phi.alt$ a precision $P$ and a mean
$P^(-1) b$, where
$
  P(phi.alt) = Q + sum_k s_k H_k = L L^top, quad b(phi.alt) = q + sum_k s_k b_k.
$
The sampler moves in $phi.alt$ and $w$, with
$
  x = L^(-top) (L^(-1) b + w).
$ <conditional>
Since $L$ and $b$ do not depend on $x$, the Jacobian of $(phi.alt, w) |-> (phi.alt, x)$ is block
triangular, and the target is
$
  log tilde(pi)(phi.alt, w) = log pi(phi.alt, x(phi.alt, w)) - sum_i log L_(i i)(phi.alt).
$ <target>
The $pi$ in @target is the model's own, so the approximations decide only how fast the sampler is.
If they are exact, then
$log pi(phi.alt, x) = log pi(phi.alt) + sum_i log L_(i i) - w^top w \/ 2 + "const"$, and so $w$ is
standard Normal and independent of $phi.alt$: there is no funnel and no ridge. For one group with
known $mu$, @conditional is @one-group, with $lambda$ computed anew at every $tau$.

Three details make this hold more widely. For a prior that is not Normal, $Q$ takes a Normal
approximation: for Student's $t$ it is $(nu + 1) \/ ((nu + 3) tau^2)$. Where an effect's mean moves with
$phi.alt$, its coordinate is $u$ plus an _offset_, the mean at $x = 0$. Then the likelihood's
gradient in the latent field stays as it was measured, and the offset enters through $q$. Zero-sum
effects are held as partial sums, which keeps $Q$ banded where the constraint would fill it.

*The gradient.* Let $overline(x)$ be the gradient of $log pi$ in $x$, and $y = L^(-1) b$.
Differentiating the two triangular solves of @conditional, and the log determinant, gives
$
  overline(w) = L^(-1) overline(x), quad overline(b) = L^(-top) overline(w), quad
  overline(L)_(i j) = -x_i overline(w)_j - overline(b)_i y_j - delta_(i j) \/ L_(i i),
$
needed only on the pattern of $L$. A reverse sweep of the factorization on the same pattern turns
$overline(L)$ into $overline(P)$. From there,
$overline(s)_k = chevron.l overline(P), H_k chevron.r + overline(b)^top b_k$, and automatic
differentiation carries $overline(Q)$ and $overline(q)$ back to $phi.alt$.

*The kernel.* The transform lies outside the model's compiled graph. It is one Numba kernel, compiled
once for all models, whose pattern and numbers are data; it calls the model's compiled density, and
nutpie calls it. So the pilot and the final run share one compilation. The kernel uses the
equivalent $L D L^top$ factorization, with $b$ as one more row. Coordinates with many neighbors are
eliminated last, as dense rows, and the others by degree or by bandwidth. Nested designs and time
series then have no fill, and cost time linear in their size. Past a budget of operations, as in
large crossed designs, the couplings of the largest factors are left out of $H$.

== Transforms before the conditional one <refinements>

The sampler's point passes through three fixed transforms before @conditional, each with its exact Jacobian.

- A _low-rank correction_ $v |-> v + U "diag"(d - 1) U^top v$, with a few orthonormal columns in $U$.
  It stretches the flattest directions of the target's Hessian in $w$, where couplings were left
  out or $H$ had to be repaired. It also whitens $phi.alt$, with the directions that covary with it,
  when the pilot finds them correlated.
- A _marginal transform_ for each scalar in $phi.alt$. A log scale has a long left tail and a short right
  tail, and no step size suits both. The target is evaluated along that axis, and its logarithm is
  halved, since a slice is narrower than a marginal. With $F$ the distribution function that
  results, the sampler moves in $t$, where $phi.alt_k approx F^(-1)(Phi(t))$.
- A _tail map_ $w_j |-> w_j + kappa_j (w_j^3 + w_j) \/ 4$ for Student's $t$ effects, with
  $kappa_j = (1 - lambda_j)^2 \/ nu$: a group keeps its prior's tails as far as the data let it.

A $t$ prior also barely shrinks an _outlier_, which a Normal would shrink more as $tau$ decreases.
So in $Q$ the group's $tau^2$ becomes $tau^2 + d_j^2 \/ (nu + 3)$, where $d_j^2$ is the pilot's
median of $u_j^2$ less 16 variances, or zero if that is negative. The variance is the larger of
$1 \/ h_j$ and that of the effect's draws.

An LKJ Cholesky factor is sampled as log standard deviations and transformed partial correlations,
because its own entries form a funnel with their row's scale.

== The pilot

*Measuring.* $H_k$ comes from finite differences of the compiled gradient, so any differentiable
likelihood will do. Its pattern is traced through the graph, and its columns are colored so that a
few gradients give all of it. It is averaged over up to 12 points, and its diagonal is raised until
it is positive definite by itself, since $Q$ vanishes as the scales grow. Then
$b_k = "mean"(nabla r_k \/ s_k) + H_k "mean"(x)$. For $a_k$, let $D$ be a second difference of $r_k$
along a random direction in the latent field. Under @quadratic, $D prop s_k$, so
$a_k = nabla_phi.alt D \/ D$.

*Modes first.* Each chain starts at its own jittered point. Damped Newton steps take the latent field to
its mode, and L-BFGS lets $phi.alt$ maximize @target at $w = 0$. That is Laplace's approximation to the
marginal of $phi.alt$, which has no funnel to fall into. The two steps alternate, and a chain that
ends far below the others restarts.

*Then a little NUTS.* Each chain makes 20 warm-up steps and 20 draws with shallow trees, and all
transforms are measured again at those draws. Up to two longer rounds follow, only if the chains
diverged, reached the limit on tree depth or mixed slowly. The final run continues each pilot chain
under transforms that no longer change, with a short warm-up if the pilot stayed within these limits, and otherwise a
longer one and a higher acceptance rate. Pilot draws are never returned. If each coordinate explains
90% of the variance of its own gradient (on average, in a latent field of over 500), and most of it in the
tails of $phi.alt$, the final run uses nutpie's integrator that is exact for a Normal. Only the
remainder then limits its step size.

The default method, `auto`, is the conditional transform. If the last round exceeds a limit, a short trial compares
the transform with `partial` and the model as written, and the plan records which won.

= Studies

_Efficiency_ is the smallest bulk or tail effective sample size (ESS) over the model's variables, for
each 1,000 gradients. Bulk ESS alone would overstate antithetic draws, which improve a mean but not an
interval. Every gradient counts: initialization, finite differences, the pilot and warm-up. A run is 4
chains of 1,000 draws unless we say otherwise. Cells give the median over seeds, with the range in
brackets; a mean of ratios is geometric, and is taken for each seed. _Divergent_ is the number of
divergences in 1,000 draws. Outside @real-data, the centered and non-centered forms are autorep's
own methods of those names, under nutpie's defaults.

== The case studies

We simulate the designs of #cite(<betancourt>, form: "prose") and of Goodrich, with new data for
each seed. @published sets our runs beside Betancourt's. His data and sampler differ from ours, so
only the pattern can agree.

#results-table(
  findings.cases.published,
  [Betancourt's figures and ours. `counts` is his mixed form.],
  text-columns: (0, 1),
  group-header: (span-columns(2)[], span-columns(2)[divergent], span-columns(2)[step size]),
  placement: auto,
) <published>

Does autorep choose as he did? @choices rounds each group's $lambda_j$, and compares it with the
form that he chose for that design. It agrees where all groups are plainly weak or strong. In the
unbalanced designs it often differs from his rule of counts, in either direction, because $I$
follows the $tau$ of each data set and a count does not.

#results-table(findings.cases.centering, [Groups that are centered.], placement: auto) <choices>

Over all cases (@case-efficiency), `auto` has #findings.cases.gain times the efficiency of the best of
the three forms chosen by hand; its smallest gain is #findings.cases.min_gain. It had a divergence in
#findings.cases.diverged runs. On the Normal designs, quadrature gives the exact mean of $log tau$.
`auto` missed it by over 4 Monte Carlo standard errors in #findings.cases.biased.auto runs, the centered form in
#findings.cases.biased.centered and the non-centered form in #findings.cases.biased.noncentered.

#results-table(findings.cases.efficiency, [Efficiency on the case studies.], placement: auto) <case-efficiency>

== Informativeness, and where the threshold belongs

@informativeness-figure varies the informativeness and the number of groups of a Normal hierarchy. In the
unbalanced design, group sizes run from 1 to 30. Over the grid, efficiency ranges from
#findings.informativeness.range.centered for the centered form, #findings.informativeness.range.noncentered for the non-centered
one, and #findings.informativeness.range.auto for `auto`, which is best in #findings.informativeness.auto_best cells. The two
fixed forms cross near $I = 1$, as @one-group suggests.

#figure(image("informativeness.svg"), caption: [Efficiency by method. Shading is the range over seeds.], placement: auto) <informativeness-figure>

@threshold-figure moves the threshold, on 16 groups of 1 to 500 observations and at three levels of
noise. At its worst level, a threshold of 1 on curvature keeps
#findings.thresholds.min_fraction.at("curvature 1") of the best threshold's efficiency, 0.1 keeps
#findings.thresholds.min_fraction.at("curvature 0.1") and 10 keeps
#findings.thresholds.min_fraction.at("curvature 10"). The best threshold on counts moves with the noise
(#findings.thresholds.best_counts), and 25 keeps #findings.thresholds.min_fraction.at("counts 25") at its
worst level.

#figure(image("thresholds.svg"), caption: [Efficiency of `threshold`, by measure and noise.], placement: auto) <threshold-figure>

== Two claims of Betancourt's

*That partial centering gains little in practice.* On the grid of @informativeness-figure, `partial` has
#findings.informativeness.gain.partial_over_threshold times the efficiency of `threshold`, and #findings.informativeness.gain.partial times that of
the better fixed form, with its pilot counted (@gains). So the claim holds for a centering that is
fixed. It does not hold for one that follows the scale: `auto` gains #findings.informativeness.gain.auto.

#results-table(findings.informativeness.gains, [Ratios of efficiency, over designs and numbers of groups.], placement: auto) <gains>

*That two groups leave a funnel under either form.* With two well-informed groups, $mu$ given $tau$
has a spread near $tau \/ sqrt(2)$, so the funnel is between $mu$ and $tau$, and no centering of
$theta$ touches it. The claim holds (@two-groups): the centered form diverged in
#findings.two_groups.diverged.centered runs and the non-centered form in #findings.two_groups.diverged.noncentered. The
conditional transform has $mu$ in its latent field, and diverged in #findings.two_groups.diverged.auto.

#results-table(
  findings.two_groups.table,
  [Two groups. 0.99 is the target acceptance rate; the error is that of the mean of $log tau$, in posterior standard deviations.],
  placement: auto,
) <two-groups>

== Real data and scaling <real-data>

Each model of @benchmark is written by hand in both forms. The baselines are `pm.sample` on each form,
under nutpie's diagonal and low-rank adaptation; the mixed form, on unbalanced one-factor models;
and VIP, where it applies. Of their runs, #findings.benchmark.unfinished_baselines did not finish, and are left out.
autorep is taken from the written form on which it does worse. Seconds are those of the whole call
in a new process with a warm disk cache, for one seed, against `pm.sample` on the faster form.
#findings.machine

#results-table(
  findings.benchmark.table,
  [The benchmark. The limit is NUTS at its defaults on as many independent standard Normals. Nothing was tuned on the models marked †.],
  group-header: (span-columns(1)[], span-columns(3)[efficiency], span-columns(3)[auto over the baseline]),
  placement: auto,
) <benchmark>

The mean gain is #findings.benchmark.mean.per_gradient per gradient, and
#findings.benchmark.held_out.per_gradient on the held-out models. Taken for each seed by itself, it is
#findings.benchmark.by_seed. Per second it is
#findings.benchmark.mean.per_second, and the call takes #findings.benchmark.mean.wall_time times as long.
On small models most of that gain is startup time: autorep finds its compiled code on disk before
PyTensor has rewritten anything. The median model reaches #findings.benchmark.limit_fraction of the limit.
`auto` can exceed it, since that limit is for the usual integrator and warm-up.

@scale gives the cost at size. With ten times the Poisson groups, a gradient takes
#findings.scale.cpu_per_gradient times the CPU time, and the call needs #findings.scale.gradients times as many.

#results-table(findings.scale.table, [Size, on simulated data: one run of 2 chains each, compilation included.], placement: auto) <scale>

== Ablation

@ablation removes one part at a time, on up to nine models of the benchmark, with trees held to
depth 7. Without the conditional transform, that is under `partial`, #findings.ablation.relative_efficiency.at("conditional transform") of
the efficiency is left. Of the refinements, noise scaling, the marginal transforms and the exact
integrator contribute most, in part because the first two bring the target near enough a Normal for the third.

#results-table(findings.ablation.components, [Efficiency without each part.], text-columns: (0, 4), placement: auto) <ablation>

The default pilot takes #findings.ablation.pilot_fraction of a run's gradients. With the modes alone and no
sampling, #findings.ablation.relative_efficiency.at("modes only") of the efficiency is kept, and a pilot of 200 + 200
draws keeps #findings.ablation.relative_efficiency.at("200 + 200") (@pilots). So a very short round of NUTS
is enough. It also tells which integrator, warm-up and method the final run needs.

#results-table(findings.ablation.schedules, [Length of the pilot, in warm-up steps and draws for each chain.], text-columns: (0, 4), placement: auto) <pilots>

== Calibration

The plan depends on the data, so we calibrate the whole pipeline by simulation. For each of four
hierarchies with eight unbalanced groups, we draw #findings.calibration.dataset_count data sets from the
prior, run a new pilot on each, and rank the true values among 99 thinned draws. `auto` is the
default call; the other methods run 2 chains of 300 draws. The test is of the ranks' distribution
function @sailynoja, and @ranks shows it.

After Bonferroni's correction over each method's #findings.calibration.test_count tests, the smallest
$p$-value is #findings.calibration.min_p_value.auto for `auto`, #findings.calibration.min_p_value.threshold for
`threshold` and #findings.calibration.min_p_value.partial for `partial`. All three come from one quantity,
the LKJ correlation; without it, `auto`'s is #findings.replication.min_other_p_value. On these data sets its ranks
are as far off under the two fixed forms (uncorrected, #findings.replication.original_rho_p_values over the five
methods), which points to the draw of the data and not to a transform. So we ran `auto` on
#findings.replication.dataset_count new LKJ data sets. There the correlation has
$p = #findings.replication.rho_p_value$ uncorrected, and the smallest corrected $p$ is #findings.replication.min_p_value.

The check can fail: the corrected $p$ is
#findings.calibration.min_p_value.at("no Jacobian") with the Jacobian dropped, and
#findings.calibration.min_p_value.at("90% of the Jacobian") with a tenth of it dropped. @divergent gives the
fraction of fits that diverged at all. A fixed centering, partial or not, is no safeguard: it leaves
the funnel's neck wherever the posterior of $tau$ reaches towards zero.

#figure(
  image("ranks.svg"),
  caption: [Calibration. Uniform ranks stay in the gray band 99 times in 100.],
  placement: auto,
) <ranks>

#results-table(
  findings.calibration.divergence_table,
  [Fits with any divergence. The two fixed forms have #findings.calibration.manual_dataset_count data sets for each family. All but `auto` have the shorter chains, and so fewer chances to diverge.],
) <divergent>

= Where autorep does not help

*Where a manual parameterization is already near the limit.* The gain per gradient is under 2 on:
#findings.benchmark.small_gain.

*Where a gradient is cheap.* The transform costs a few passes over the latent field, which can exceed the model's
own gradient when groups have few observations. Models with a lower ESS per second than the baseline's:
#findings.benchmark.lower_ess_per_second. Models whose call takes over 1.5 times as long: #findings.benchmark.longer_wall_time.

*On the first call.* With empty caches, radon takes #findings.scale.cold_cache.auto seconds against
#findings.scale.cold_cache.at("pm.sample") for `pm.sample`, since the kernel must be compiled once. With warm
ones it takes #findings.scale.warm_cache.auto against #findings.scale.warm_cache.at("pm.sample").

*Where one quadratic fits poorly.* Products of effects, a scale for each element and heavy tails
leave `auto` far under the limit, though ahead of the baselines. R-hat exceeded 1.01, or more than 1
draw in 1,000 diverged, on: #findings.benchmark.unconverged.

*Where the coordinates are not the trouble.* Separate modes, and scales that the data and prior
leave unbounded, are properties of the posterior. No bijection of this kind removes them.

#place.flush()
= Sources

We read the sections of #cite(<betancourt>, form: "prose") on parameterization and his examples
with one-dimensional effects in their source form, which holds no output. His divergence counts,
his step sizes and his multivariate design are quoted at second hand, as are the designs from Ben
Goodrich's StanCon 2018 tutorial _(Moderately) Advanced Hierarchical Models_, which we did not open.
Of the other works we read the
abstract and at most the opening paragraphs, and what we say of them rests on that: some of what we
list as added may be in their full texts. The benchmark's data sets are credited in
`docs/benchmarks.md`.

#set text(size: 9pt)
#bibliography("references.bib", title: "References", style: "apa")
