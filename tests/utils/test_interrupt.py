"""The cancellation of a fit by SIGINT."""

import signal
import time

import pytest

from tests.helpers.processes import posix_only, start_python, wait_for_output


@posix_only
@pytest.mark.parametrize(
    ("model", "shape"),
    [
        ("KernelSVC(C=100)", (200_000, 30)),
        ("KernelSVC(presolve=False)", (12_000, 30)),
        ("KernelSVC(kernel='linear', C=1e4)", (60_000, 600)),
        ("KernelSVCCV(Cs=1, gammas=1)", (100_000, 30)),
        ("Perceptron(max_iter=10**6, n_iter_no_change=10**6)", (200_000, 30)),
    ],
)
def test_sigint_stops_long_fit(model, shape):
    process = start_python(f"""
import signal
signal.signal(signal.SIGINT, signal.default_int_handler)
{model}.set_params(max_iter=5).fit(X[:900], y[:900])
X, y = rng.normal(size={shape}), rng.integers(3, size={shape[0]})
print(flush=True)
while True:  # A fast machine may finish one fit before the signal.
    {model}.fit(X, y)
""")
    process.stdout.readline()
    time.sleep(1.5)
    process.send_signal(signal.SIGINT)
    signal_time = time.monotonic()
    assert "KeyboardInterrupt" in wait_for_output(process)[1]
    assert time.monotonic() - signal_time < 5  # It takes well under a second on an idle machine.
