"""What a stack shows before training."""
