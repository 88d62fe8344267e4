"""The presolve: an approximate solution of the dual by SMO, which shows which variables end at their bounds.

`shrinking` holds its loop, `working_set` the selection of variables, and `smo` the steps on one working set.
"""
