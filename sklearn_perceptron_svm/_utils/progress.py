"""The one progress bar that `verbose=True` shows."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

type ProgressCallback = Callable[[int, str], None]  # called with the steps just finished and a short status


def discard_progress(steps: int, status: str) -> None:
    """The `ProgressCallback` of a fit without `verbose`."""


@contextmanager
def show_progress(estimator: object, verbose: int, total: int | None, unit: str) -> Iterator[ProgressCallback]:
    """Yield a callback that advances a bar of `total` steps, named `unit`, if `verbose` is set."""
    if not verbose:
        yield discard_progress
        return
    from tqdm.auto import tqdm  # Quiet fits skip the import.

    with tqdm(desc=type(estimator).__name__, total=total, unit=unit, miniters=0) as bar:

        def update_bar(steps: int, status: str) -> None:
            bar.set_postfix_str(status, refresh=False)
            bar.update(steps)

        yield update_bar
