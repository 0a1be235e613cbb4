"""Apply a model to a whole stack: the result, its maps, and the outcome that front ends show.

Start at `restoration.py`.
"""
