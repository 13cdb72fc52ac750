name: nbdist
channels:
  - conda-forge
dependencies:
  - python=3.12
  - pytorch-cpu=2.13  # PyPI's torch is a CUDA build of several GB
  - cloudpickle
  - ipywidgets
  - jupyterlab
  - markdown-it-py
  - matplotlib-base
  - numpy
  - pandas
  - psutil
  - python-xxhash
  - scikit-learn
  - threadpoolctl
  - pip
  - pip:
      - ..  # nbdist; conda reads the path from this folder
