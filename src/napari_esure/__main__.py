from napari_esure.cli import main

main()
