"""Files to stacks and back, one module a format."""
