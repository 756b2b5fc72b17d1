"""Practice and exam problems, generated from a seed.

`families` generates them, `marking` judges an answer, and `notebooks` and `papers` lay them out. A
problem is plain data that is stored with its answer, so later releases can still mark it.
"""
