"""What is measured in a stack before training: its noise, its detector's faults, and which other planes can help.

Begin with `pipeline`, which takes the steps in order, and `result`, which holds what they find.
"""
