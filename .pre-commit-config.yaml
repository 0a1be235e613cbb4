# The quick checks of .ci/run, with the tools of the active environment: pip install -e ".[dev]" && pre-commit install
repos:
  - repo: local
    hooks:
      - {id: ruff, name: ruff, entry: ruff check --fix, language: system, types_or: [python, pyi]}
      - {id: format, name: format, entry: ruff format, language: system, types_or: [python, pyi]}
      - {id: mypy, name: mypy, entry: mypy, language: system, files: ^src/, pass_filenames: false}
      - {id: imports, name: imports, entry: lint-imports, language: system, files: ^src/, pass_filenames: false}
      - {id: manifest, name: manifest, entry: npe2 validate --imports napari.yaml, language: system, files: ^src/, pass_filenames: false}
      - {id: tests, name: tests, entry: pytest, language: system, pass_filenames: false, always_run: true, stages: [manual]}
