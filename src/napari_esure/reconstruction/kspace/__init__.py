"""MRI reconstruction: images from undersampled k-space, of one receive coil or several. Start at `job.py`."""
