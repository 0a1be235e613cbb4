"""The file formats, each a module or a package. `io/registry.py` finds them by suffix.

Every format that is read defines ``list_entries(path)``, which lists the images in a file. Each `Entry` can load its
image as a `Stack`: an array with named axes and calibration, whose pixels stay on disk until they are sliced.

A format that is written also defines ``create(path, like, dtype, record)``. It is a context manager that yields an
array to be filled block by block, and completes the file on exit. `like` is the stack whose shape, axes and calibration
the file gets, and `record` is text that says how the result was made. If the format cannot hold every stack, it defines
``explain_unsupported(like, dtype)`` too. That returns the reason or None, and is called before any work is done.

A stack's axes have the letters T (time), Z, C (channels), Y and X; S for the samples of a colour pixel, such as red,
green and blue; and Q for anything else. A step is the physical distance or time from one element of an axis to the
next. Metadata for which a stack has no field go into its dictionary `extras`, whose keys `data/extras.py` describes.
"""
