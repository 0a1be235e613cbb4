"""The file formats, each a module or a package. `io/registry.py` finds them by suffix.

Every format that is read defines ``entries(path)``, which lists the images in a file. Each `Entry` can load its image
as a `Stack`: an array with named axes and calibration, whose pixels stay on disk until they are sliced.

A format that is written also defines ``create(path, like, dtype, record)``. It is a context manager that yields an
array to be filled block by block, and completes the file on exit. `like` is the stack whose shape, axes and calibration
the file gets, and `record` is text that says how the result was made. If the format cannot hold every stack, it defines
``explain_unsupported(like, dtype)`` too, which is asked before any work is done.
"""
