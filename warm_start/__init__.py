"""The recipe that trains the package's starting weights on generated images. See docs/starting-weights.md."""
