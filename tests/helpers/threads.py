"""A mock of the thread pools that threadpoolctl controls."""

import threading
from types import SimpleNamespace


def create_mock_library(limit, *, per_thread=False, user_api="blas", internal_api="openblas", layer="pthreads"):
    """Return a mock threadpoolctl controller whose thread limit is `limit`, either process-wide or `per_thread`."""
    state = threading.local() if per_thread else SimpleNamespace()

    class MockLibrary:
        def get_num_threads(self):
            return getattr(state, "limit", limit)

        def set_num_threads(self, limit):
            state.limit = limit

        num_threads = property(get_num_threads)

    controller = MockLibrary()
    vars(controller).update(user_api=user_api, internal_api=internal_api, threading_layer=layer)
    return controller
