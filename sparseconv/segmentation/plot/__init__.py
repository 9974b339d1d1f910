"""Plots of labelled points and of training runs."""
