name: napari-esure
display_name: eSURE denoiser
visibility: public
categories: ["Image Processing", "Measurement", "IO", "Dataset"]
contributions:
  commands:
    - {id: napari-esure.noise, title: Noise, python_name: "napari_esure.plugin.noise_widget:NoiseWidget"}
    - {id: napari-esure.widget, title: Denoise, python_name: "napari_esure.plugin.denoise_widget:DenoiseWidget"}
    - {id: napari-esure.apply, title: Apply, python_name: "napari_esure.plugin.apply_widget:ApplyWidget"}
    - {id: napari-esure.measure, title: Measure, python_name: "napari_esure.plugin.measure_widget:MeasureWidget"}
    - id: napari-esure.reconstruct
      title: Reconstruct
      python_name: napari_esure.plugin.reconstruct_widget:ReconstructWidget
    - {id: napari-esure.denoise, title: Denoise, python_name: "napari_esure.plugin.launcher:denoise_selected"}
    - {id: napari-esure.function, title: Denoise an array, python_name: "napari_esure.plugin.function:esure_denoise"}
    - {id: napari-esure.read, title: Open an image, python_name: "napari_esure.plugin.files:get_reader"}
    - {id: napari-esure.write, title: Save with calibration, python_name: "napari_esure.plugin.files:write_layer"}
    - {id: napari-esure.write_channels, title: Save as channels, python_name: "napari_esure.plugin.files:write_layers"}
    - {id: napari-esure.cells, title: Noisy cells, python_name: "napari_esure.plugin.files:cells"}
    - {id: napari-esure.cell_stack, title: Noisy z-stack, python_name: "napari_esure.plugin.files:cell_stack"}
    - {id: napari-esure.two_stains, title: Two stains, python_name: "napari_esure.plugin.files:two_stains"}
    - {id: napari-esure.spectral, title: Spectral image, python_name: "napari_esure.plugin.files:spectral"}
    - {id: napari-esure.calcium, title: Calcium movie, python_name: "napari_esure.plugin.files:calcium"}
    - {id: napari-esure.complex_rf, title: Complex RF image, python_name: "napari_esure.plugin.files:complex_rf"}
    - {id: napari-esure.speckled, title: Speckled radar image, python_name: "napari_esure.plugin.files:speckled"}
  widgets:
    - {command: napari-esure.noise, display_name: Noise}
    - {command: napari-esure.widget, display_name: Denoise}
    - {command: napari-esure.apply, display_name: Apply}
    - {command: napari-esure.measure, display_name: Measure}
    - {command: napari-esure.reconstruct, display_name: Reconstruct}
    # napari-assistant files a function under the words before ">".
    - {command: napari-esure.function, display_name: "Filtering / noise removal > eSURE", autogenerate: true}
  menus:
    napari/layers/filter:
      - command: napari-esure.denoise
  # Every suffix in io/registry.py but those that napari reads by itself, and no folders: where there is a second
  # reader, viewer.open(path, plugin=None) fails. napari also lists NIfTI and HDF5, but needs other packages for them.
  readers:
    - command: napari-esure.read
      filename_patterns:
        - "*.h5"
        - "*.hdf5"
        - "*.hdf"
        - "*.he5"
        - "*.ims"
        - "*.hspy"
        - "*.mat"
        - "*.nd2"
        - "*.czi"
        - "*.lif"
        - "*.mrc"
        - "*.mrcs"
        - "*.map"
        - "*.rec"
        - "*.st"
        - "*.nii"
        - "*.nii.gz"
        - "*.ima"
  writers:
    - command: napari-esure.write
      display_name: with axes and calibration
      layer_types: [image]
      filename_extensions: [.tif, .tiff, .npy, .zarr, .mrc, .nii, .nii.gz]
    - command: napari-esure.write_channels
      display_name: as the channels of one image
      layer_types: ["image{2,8}"]
      filename_extensions: [.tif, .tiff, .npy, .zarr]
  sample_data:
    - {command: napari-esure.cells, key: cells, display_name: Noisy cells}
    - {command: napari-esure.cell_stack, key: cell_stack, display_name: Noisy z-stack}
    - {command: napari-esure.two_stains, key: two_stains, display_name: Two-channel z-stack}
    - {command: napari-esure.spectral, key: spectral, display_name: Spectral image (32 channels)}
    - {command: napari-esure.calcium, key: calcium, display_name: Calcium movie}
    - {command: napari-esure.complex_rf, key: complex_rf, display_name: Complex RF image}
    - {command: napari-esure.speckled, key: speckled, display_name: Speckled radar image}
