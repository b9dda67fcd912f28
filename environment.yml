# micromamba create -f environment.yml, from this folder. Then run make with PYTHON=python.
name: gradient-as-retrieval
channels:
  - conda-forge
dependencies:
  - python=3.13
  - pip
  - make
  - cxx-compiler
  - pip:
      - torchvision
      - --editable .[dev]
