"""Compilation with numba. Every use of numba's private API is in this package."""
