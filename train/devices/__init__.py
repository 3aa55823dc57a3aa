"""Fitting a run to its devices and hosts."""
