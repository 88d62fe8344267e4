"""Data generators, reference implementations and utilities that several test modules share."""
