"""The built-in checks: each `Check` is a global of its lesson's module, `lesson_NN.py`."""
