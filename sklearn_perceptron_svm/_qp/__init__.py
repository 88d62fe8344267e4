"""The Wolfe dual of every kernel SVM, and its solver.

With the signs of the labels absorbed into the multipliers β, each problem is the quadratic program

    minimise ½βᵀKβ − pᵀβ    subject to    lower ≤ β ≤ upper,    one or two equality constraints.

K is the kernel matrix and p the linear term. Each variable belongs to exactly one equality constraint, which fixes the
sum of its variables. For a C-SVC, β = yα, p = y and Σβ = 0.

The solver maintains the negative gradient g = p − Kβ. As in libsvm, the up set of a constraint holds its variables with
β < upper, and the low set those with β > lower. A variable in both is free. β is optimal when, for each constraint,

    g_max = max{g : up set}  ≤  g_min = min{g : low set}.

The largest g_max − g_min is the KKT violation. At the optimum, the free variables of a constraint have the same g.
That value is the Lagrange multiplier of the constraint, and is called its intercept.

`solver.solve_dual` is the entry point.
"""
