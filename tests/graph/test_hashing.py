"""The graph hash that keys compiled code."""

import pytensor
import pytensor.tensor as pt

from autorep.graph.hashing import hash_graph_structure


def test_hash_graph_structure_depends_on_numeric_attributes_of_op():
    x = pt.dvector()
    keys = [
        hash_graph_structure([x], [pytensor.gradient.grad_clip(x, -bound, bound)])
        for bound in (1, 1, 2)
    ]
    assert keys[0] == keys[1] != keys[2]
