"""The tolerances that several stages of the dual solver share.

A KKT violation is relative here: it is divided by the problem's `violation_scale`, which is a constant or the margin ρ.
`min_violation_scale` is the lower bound that round-off sets on ρ. The presolve is the approximate solve that precedes
cvxopt, and `presolve_tol` is the violation at which it stops.
"""

# The KKT violation below which an ordinary fit ends.
EXACT_TARGET_TOL = 1e-7
# The smallest KKT violation that the solver targets by itself.
MIN_TARGET_TOL = 1e-10
# The smallest KKT violation that gradients and matrix products in float32 can reach.
MIN_FLOAT32_TOL = 1e-5
# float32 suffices while the estimated gradient round-off is below this multiple of the KKT violation.
# The estimate is usually several times too large.
MAX_FLOAT32_ROUNDOFF_RATIO = 6
# The factor by which a KKT violation or a duality gap must fall to count as progress.
PROGRESS_FACTOR = 10
# The factor by which the jitter on a diagonal grows each time that a Cholesky factorisation fails.
JITTER_GROWTH = 10
# The KKT violation at which the presolve passes a problem to cvxopt, unless the caller sets `coarse_tol`.
DEFAULT_PRESOLVE_TOL = 3e-3
# The presolve's inner solvers target this fraction of `presolve_tol`, so that the variables outside their working set
# seldom make another pass necessary.
INNER_TOL_FACTOR = 0.5
# w counts as 0 if ‖w‖² is below this fraction of `min_violation_scale`, which is millions of times the round-off.
ZERO_WEIGHTS_RTOL = 1e-6
