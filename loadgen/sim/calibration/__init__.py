"""Fitting the simulator's times to measured runs."""
