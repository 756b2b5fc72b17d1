"""The code that makes the strategies general and fast. Learners need not read it."""
