"""Factories of functions that corrupt one fitted attribute of a model."""

import scipy.sparse as sp


def make_assignment(name, value):
    """Return an edit that sets the attribute `name` to `value`."""
    return lambda model: setattr(model, name, value)


def make_sparse_corruption(name, array_name="indices"):
    """Return an edit that makes the attribute sparse, if it is not, and puts one of its indices out of range."""

    def edit(model):
        if not sp.issparse(getattr(model, name)):
            setattr(model, name, sp.csc_array(getattr(model, name)))
        getattr(getattr(model, name), array_name)[-1] = 2**30

    return edit
