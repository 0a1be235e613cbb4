"""The file formats, each a module or a package. `io/registry.py` finds them by suffix."""
