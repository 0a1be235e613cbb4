"""Export a trained denoiser for other programs, as ONNX or as a bioimage.io package. `exporting.py` has the steps."""
