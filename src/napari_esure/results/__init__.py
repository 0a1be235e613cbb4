"""A model at work on a whole stack: the result, its maps, and the outcome that front ends show."""
