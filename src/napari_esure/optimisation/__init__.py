"""The training loop and its optimisers, which denoising and reconstruction share."""
