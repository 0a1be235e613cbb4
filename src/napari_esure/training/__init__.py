"""From stacks to weights."""
