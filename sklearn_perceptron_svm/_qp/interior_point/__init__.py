"""Solving a subproblem of the SVM dual with cvxopt's primal-dual interior-point method.

The entry point is `step_qp.solve_step_qp`. It builds a warm start (`initial_point`), runs cvxopt (`cvxopt_adapter`) and
rounds the result to the bounds (`crossover`). cvxopt's linear systems are solved by a `kkt_system.KKTSystem`. The other
modules implement that interface for a stored block of the kernel matrix, starting from `block_system`.
"""
