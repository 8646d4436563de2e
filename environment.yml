# conda-forge has no PyTorch for this Python yet, so pip installs what pyproject.toml lists.
name: paperlib
channels:
  - conda-forge
dependencies:
  - python>=3.15
  - pip
  - pip:
      - --editable .[book,test]
