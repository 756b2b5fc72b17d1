"""The checks of the capstone (lesson 21): one module for each milestone, and their helpers."""
