"""Fitting the cost model to published runs: `python -m benchmarks.fitting.fit FOLDER`."""
