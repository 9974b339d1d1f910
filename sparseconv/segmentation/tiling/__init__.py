"""Cutting a survey of any size into tiles with buffers."""
