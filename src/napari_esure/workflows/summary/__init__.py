"""The quality control of a batch: a table with a row for each result and channel, the doubtful ones first.

When a result is made, `describing.py` turns it into plain JSON (`figures.py`) with thumbnails, which the output
folder's journal keeps. At the end of a run, `records.py` gathers the rows of every run that has used the folder,
`flags.py` says which are doubtful, and `writing.py` writes summary.csv and summary.html.
"""
