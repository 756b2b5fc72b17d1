"""Running a class. nbgrader keeps the gradebook and the exchange, and our checks do the grading."""
