# The linters of ./.env, so that their versions are those of `make lint`. Run `make env` first.
repos:
  - repo: local
    hooks:
      - { id: ruff, name: ruff, entry: .env/bin/ruff check --fix, language: system, types: [python] }
      - id: format
        name: format
        entry: .env/bin/ruff format
        language: system
        types_or: [python, markdown] # `make lint` also checks the Python in the manual
      - { id: c-format, name: c-format, entry: .env/bin/clang-format -i, language: system, types: [c] }
      - id: mypy
        name: mypy
        entry: .env/bin/mypy
        language: system
        types: [python]
        pass_filenames: false
      - id: imports
        name: import-linter
        entry: .env/bin/lint-imports
        language: system
        types: [python]
        pass_filenames: false
