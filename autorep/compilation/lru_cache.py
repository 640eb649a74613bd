"""An in-memory cache for results that are keyed by a graph hash."""

from collections import OrderedDict
from collections.abc import Callable

from autorep.graph.traversal import GRAPH_LOCK


class LRUCache[T]:
    """Keeps the ``max_size`` most recently used values."""

    def __init__(self, max_size: int) -> None:
        self._max_size = max_size
        self._values: OrderedDict[str, T] = OrderedDict()

    def get_or_create(self, key: str | None, create_value: Callable[[], T]) -> T:
        """Return the value for ``key``, calling ``create_value`` under `GRAPH_LOCK` on a miss.

        A ``key`` of None is always a miss, and its value is not stored.
        """
        with GRAPH_LOCK:
            if key is None:
                return create_value()
            if key not in self._values:
                self._values[key] = create_value()
                if len(self._values) > self._max_size:
                    self._values.popitem(last=False)
            self._values.move_to_end(key)
            return self._values[key]
