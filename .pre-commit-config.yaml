# The tools are those of the active environment, which tests/requirements.txt pins for CI too.
repos:
  - repo: local
    hooks:
      - id: clang-format
        name: clang-format
        entry: clang-format -i
        language: system
        files: \.(cpp|hpp|cu|cuh)$
      - id: ruff-check
        name: ruff check
        entry: ruff check --fix
        language: system
        files: \.pyi?$
      - id: ruff-format
        name: ruff format
        entry: ruff format
        language: system
        files: \.pyi?$
