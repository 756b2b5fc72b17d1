"""Figures: timelines, plots and interactive explorers. Import each from its own module."""
