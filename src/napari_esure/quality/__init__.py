"""Judge a denoised result without a clean image: its error, its residual, and the verdict in words.

Start at `assessment.py`.
"""
