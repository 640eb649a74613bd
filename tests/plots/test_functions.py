import io

import arviz as az
import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
import pytest

from autorep import plot_centering, plot_efficiency, plot_funnel, sample

matplotlib.use("agg")
INVALID_MATHTEXT = r"$\frac{$"  # rendering raises if Matplotlib parses this label as mathtext


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def model():
    with pm.Model(coords={"site": ["moderate", INVALID_MATHTEXT, "precise"]}) as model:
        theta = pm.Normal("theta", pm.Normal("mu", 0, 5), pm.HalfNormal("tau", 5), dims="site")
        pm.Normal("y", theta, [3, 30, 0.1], observed=[1, 4, -2])
    return model


@pytest.fixture(scope="module")
def idata(model):
    """A trace of 400 draws, of which 5 are marked as divergent."""
    idata = sample(200, model=model, method="noncentered", chains=2, random_seed=1, quiet=True)
    idata["sample_stats"]["diverging"].values[:] = np.arange(400).reshape(2, 200) % 80 == 0
    return idata


def create_summary(informativeness, variable="theta", groups=None):
    informativeness = np.array(informativeness, float)
    return pd.DataFrame(
        {
            "variable": variable,
            "group": groups or range(len(informativeness)),
            "count": np.arange(1, len(informativeness) + 1),
            "informativeness": informativeness,
            "centering": informativeness / (1 + informativeness),
        }
    )


def render_axes(plots):
    """Render the figure, which raises on an invalid label, and return its array of axes."""
    assert isinstance(plots, az.PlotCollection)
    plots.get_viz("figure").savefig(io.BytesIO(), format="png")
    return plots.viz["plot"].values


def get_points(axes, collection_index=0):
    return np.asarray(axes.collections[collection_index].get_offsets())


def get_texts(artists):
    return [artist.get_text() for artist in artists]


def test_plot_centering_shows_every_group_and_labels_extreme_groups():
    summary = create_summary([3, 0, 1], groups=[("a", 1), INVALID_MATHTEXT, "c"])
    (axes,) = render_axes(plot_centering(summary))
    np.testing.assert_allclose(get_points(axes), [[0, 0], [1, 0.5], [3, 0.75]])
    assert axes.get_xlim()[0] < 0  # a log axis would omit the group with informativeness 0
    assert get_texts(axes.texts) == [INVALID_MATHTEXT, "a, 1"]


def test_plot_centering_with_var_names_has_panel_and_histogram_for_each():
    informativeness = np.geomspace(0.01, 100, 5000)
    summary = pd.concat([create_summary(informativeness, name) for name in "abcdefg"])
    assert len(render_axes(plot_centering(summary))) == 6
    panels = render_axes(plot_centering(summary, var_names=["g", "b"]))
    assert [axes.get_title() for axes in panels] == ["g: 5,000 groups", "b: 5,000 groups"]
    assert len(panels[0].texts) == 2
    heights, edges, _ = panels[0].patches[0].get_data()
    counts, _ = np.histogram(informativeness, edges)
    assert counts.sum() == 5000
    np.testing.assert_allclose(heights / heights.sum(), counts / 5000)


def test_plot_centering_without_informativeness_falls_back_to_counts():
    summary = create_summary([np.nan, np.nan]).assign(centering=[0.0, 1.0])
    (axes,) = render_axes(plot_centering(summary))
    np.testing.assert_allclose(get_points(axes), [[1, 0], [2, 1]])
    (axes,) = render_axes(plot_centering(summary.assign(count=np.nan)))
    assert get_texts(axes.texts) == ["not measured"]


def test_plot_centering_with_trace_uses_its_plan(idata):
    (axes,) = render_axes(plot_centering(idata))
    assert list(get_points(axes)[:, 1]) == [0, 0, 0]


def test_plot_funnel_by_default_shows_extreme_groups_in_both_coordinates(idata, model):
    least_informed, most_informed = render_axes(plot_funnel(idata, model))
    model_axes, sampler_axes = most_informed
    assert least_informed[0].get_xlabel() == f"theta[{INVALID_MATHTEXT}]"
    assert model_axes.get_xlabel() == "theta[precise]"
    is_divergent = idata["sample_stats"]["diverging"].values
    theta, mu, tau = (
        idata["posterior"][name].values[is_divergent] for name in ("theta", "mu", "tau")
    )
    assert len(get_points(model_axes)) == 395
    np.testing.assert_allclose(get_points(model_axes, 1), np.c_[theta[:, 2], np.log(tau)])
    np.testing.assert_allclose(get_points(sampler_axes, 1)[:, 0], (theta[:, 2] - mu) / tau)


def test_plot_funnel_in_model_context_selects_groups_by_label(idata, model):
    with model:
        (row,) = render_axes(plot_funnel(idata, groups=["moderate"]))
    assert row[0].get_xlabel() == "theta[moderate]"


def test_plot_funnel_with_unknown_group_or_effect_raises(idata, model):
    with pytest.raises(ValueError, match="theta has no group 'unknown'"):
        plot_funnel(idata, model, groups=["unknown"])
    with pytest.raises(ValueError, match="Cannot plot var_name='tau'. The effects are: theta"):
        plot_funnel(idata, model, var_name="tau")


@pytest.mark.parametrize("data_name", ["sigma", "observed"])
def test_plot_funnel_after_set_data_raises(data_name):
    with pm.Model() as model:
        theta = pm.Normal("theta", 0, pm.HalfNormal("tau"), shape=2)
        sigma = pm.Data("sigma", [1.0, 2.0])
        pm.Normal("y", theta, sigma, observed=pm.Data("observed", [0.0, 1.0]))
        idata = sample(20, method="noncentered", tune=20, chains=1, random_seed=1, quiet=True)
        pm.set_data({data_name: [3.0, 4.0]})
    with pytest.raises(ValueError, match=rf"data \['{data_name}'.* differ from the trace's"):
        plot_funnel(idata, model)


def test_plot_efficiency_shows_medians_and_annotates_invalid_runs():
    table = pd.DataFrame(
        {
            "method": ["valid"] * 3 + [INVALID_MATHTEXT, "failing"],
            "status": ["ok"] * 3 + ["biased", "failed"],
            "ess_per_gradient": [0.01, 0.02, 0.09, 0.5, np.nan],
            "ess_per_second": [100, 300, 200, 4000, np.nan],
        }
    )
    gradient_axes, time_axes = render_axes(plot_efficiency(table))
    assert [bar.get_width() for bar in gradient_axes.patches] == [20, 500]
    assert list(get_points(time_axes)[:, 0]) == [100, 300, 200]
    assert get_texts(time_axes.texts) == ["200", "4,000 (biased)", "(failed)"]
    assert get_texts(gradient_axes.get_yticklabels()) == ["valid", INVALID_MATHTEXT, "failing"]


def test_plot_functions_with_invalid_argument_raise_and_create_no_figure():
    with pytest.raises(TypeError, match="`plan` must be a Plan, DataTree or DataFrame, not str"):
        plot_centering("plan.json")
    with pytest.raises(ValueError, match="no hierarchical effect"):
        plot_centering(create_summary([]))
    with pytest.raises(ValueError, match="lacks the columns method, status"):
        plot_efficiency(create_summary([1]))
    assert not plt.get_fignums()
