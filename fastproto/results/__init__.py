"""Figures, their intervals, and their tables and plots."""
