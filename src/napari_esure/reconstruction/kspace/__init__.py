"""Images from undersampled k-space, of one coil or several."""
