import numpy as np
import pytest

from autorep.diagnostics.draws import iterate_element_blocks
from tests.diagnostics.traces import generate_draws


@pytest.mark.parametrize("order", ["C", "F"])
def test_iterate_element_blocks_in_any_memory_order_yields_elements_in_c_order(order):
    draws = np.asarray(generate_draws(30, 20), order=order)
    blocks = list(iterate_element_blocks(draws))
    assert len(blocks) > 1
    np.testing.assert_array_equal(np.concatenate(blocks, axis=2), draws.reshape(4, 1000, -1))
