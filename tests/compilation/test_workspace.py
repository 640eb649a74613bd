"""The kernel's per-thread state."""

import numpy as np

import autorep
from autorep.compilation.workspace import Workspace
from tests.models import build_schools_model
from tests.pilot_hooks import build_transformed_density


def test_workspace_rejects_distant_position_only_during_warmup():
    model = build_schools_model()
    density = build_transformed_density(model, autorep.make_plan(model, random_seed=1, quiet=True))
    workspace = Workspace(density.table)
    initial_position = np.zeros(density.table.size)
    position = np.append(initial_position[1:], 60)
    workspace.limit_warmup(initial_position, draw_count=1, radius=50)
    assert workspace.compute_log_density(position)[0] == -np.inf
    assert not workspace.get_failures()
    workspace.limit_warmup(initial_position, draw_count=0, radius=50)
    assert np.isfinite(workspace.compute_log_density(position)[0])
