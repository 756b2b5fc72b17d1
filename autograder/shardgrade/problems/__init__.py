"""Problems that are drawn from a seed, for practice and for exams.

`families` draws them, `marking` judges an answer, and `notebooks` and `pages` lay them out. A drawn
problem is plain data that is stored with its answer, so it outlives the code that drew it.
"""
