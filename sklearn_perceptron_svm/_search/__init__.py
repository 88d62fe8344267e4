"""The cross-validated grid search over C and gamma that implements `KernelSVCCV`.

A candidate is one pair (C, gamma). From the top down, the modules are:

- `grid`: divides the candidates and folds into parallel tasks, and calls the scorers.
- `regularization_path`: for one gamma, solves the folds at each C until their test predictions are stable.
- `trainer`: solves the duals of several folds to a given tolerance, and chooses the method and the precision.
- `stored_presolve`: compiled SMO on a stored kernel matrix, which is the trainer's usual method.

`fold_estimator` presents a fold's solution to a scorer as an estimator. `scoring` builds the scorers and routes
metadata, `containers` indexes the caller's data, and `results` builds `cv_results_`.
"""
