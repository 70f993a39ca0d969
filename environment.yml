# conda env create -f environment.yml && conda activate robnb
# The libraries and their versions are listed once, in pyproject.toml.
name: robnb
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - make
  - pip
  - pip:
      - --editable .[lab,test]
