name: napari-esure
display_name: eSURE denoiser
categories: ["Image Processing"]
contributions:
  commands:
    - {id: napari-esure.noise, title: Noise, python_name: "napari_esure.plugin.noise_widget:NoiseWidget"}
    - {id: napari-esure.train, title: Train, python_name: "napari_esure.plugin.train_widget:TrainWidget"}
    - {id: napari-esure.apply, title: Apply, python_name: "napari_esure.plugin.apply_widget:ApplyWidget"}
    - id: napari-esure.reconstruct
      title: Reconstruct
      python_name: napari_esure.plugin.reconstruct_widget:ReconstructWidget
    - {id: napari-esure.denoise, title: Denoise, python_name: "napari_esure.plugin.launcher:denoise_selected"}
    - {id: napari-esure.read, title: Open an image, python_name: "napari_esure.plugin.files:get_reader"}
    - {id: napari-esure.write, title: Save with calibration, python_name: "napari_esure.plugin.files:write_layer"}
    - {id: napari-esure.cells, title: Noisy cells, python_name: "napari_esure.plugin.files:cells"}
    - {id: napari-esure.cell_stack, title: Noisy z-stack, python_name: "napari_esure.plugin.files:cell_stack"}
    - {id: napari-esure.calcium, title: Calcium movie, python_name: "napari_esure.plugin.files:calcium"}
    - {id: napari-esure.complex_rf, title: Complex RF image, python_name: "napari_esure.plugin.files:complex_rf"}
    - {id: napari-esure.speckled, title: Speckled radar image, python_name: "napari_esure.plugin.files:speckled"}
  widgets:
    - {command: napari-esure.noise, display_name: Noise}
    - {command: napari-esure.train, display_name: Train}
    - {command: napari-esure.apply, display_name: Apply}
    - {command: napari-esure.reconstruct, display_name: Reconstruct}
  menus:
    napari/layers/filter:
      - command: napari-esure.denoise
  # Only suffixes that napari's own reader leaves alone: a second reader for one breaks viewer.open.
  readers:
    - command: napari-esure.read
      filename_patterns: ["*.mat", "*.h5", "*.hdf5", "*.nd2", "*.czi", "*.lif", "*.mrc"]
  writers:
    - command: napari-esure.write
      display_name: with axes and calibration
      layer_types: [image]
      filename_extensions: [.tif, .tiff, .npy, .zarr, .mrc]
  sample_data:
    - {command: napari-esure.cells, key: cells, display_name: Noisy cells}
    - {command: napari-esure.cell_stack, key: cell_stack, display_name: Noisy z-stack}
    - {command: napari-esure.calcium, key: calcium, display_name: Calcium movie}
    - {command: napari-esure.complex_rf, key: complex_rf, display_name: Complex RF image}
    - {command: napari-esure.speckled, key: speckled, display_name: Speckled radar image}
