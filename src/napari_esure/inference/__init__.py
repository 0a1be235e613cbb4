"""From weights to a result and its error."""
