"""Files in; files and a verdict out."""
