"""Scoring a model, or labelled files against references."""
