name: benchlib
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pytorch>=2.6,<3
  - torchvision>=0.21,<1
  - numpy>=2,<3
  - pillow>=11,<13
  - h5py>=3.12,<4
  - hdf5plugin>=5,<8
  - numba>=0.61,<1
  - libjpeg-turbo>=3,<4
  - pandas>=2.2,<4
  - matplotlib-base>=3.10,<4
  - scikit-image>=0.24,<1
  - scipy>=1.13,<2
  - psutil>=6,<8
  - filelock>=3.15,<4
  - lazy-loader>=0.4,<1
  - platformdirs>=4,<5
  - threadpoolctl>=3.5,<4
  - tqdm>=4.66,<5
  - cloudpickle>=3,<4
  - jinja2>=3.1,<4
  # FFCV is compiled at install time, against OpenCV 4 and libjpeg-turbo.
  - libopencv=4.*=headless*
  - py-opencv=4.*
  - pkg-config>=0.29,<1
  - cxx-compiler>=1.7,<3
  # Notebooks
  - jupyterlab>=4.2,<5
  - ipywidgets>=8.1,<9
  - papermill>=2.6,<3
  - nbval>=0.11,<1
  # Checks
  - pytest>=8,<10
  - pytest-xdist>=3.6,<4
  - pytest-timeout>=2.3,<3
  - hypothesis>=6.100,<7
  - ruff>=0.12,<1
  - mypy>=1.15,<3
  - setuptools>=77,<90
  - pip>=24,<28
  - pip:
      - ffcv==1.0.2
      - imagecodecs>=2025.3.30,<2028  # conda-forge's build would pull in dozens of image libraries
      - nvidia-dali-cuda120>=2,<3
      - timm>=1,<2
      - pyarrow>=17,<30
      - datasets>=4,<6
      - webdataset>=1,<2
      - litdata>=0.2.76,<0.3
      - spdl>=0.8,<0.9
      - lightning>=2.4,<3  # this and the next three for tests
      - netCDF4>=1.7,<2
      - accelerate>=1,<2
      - albumentations>=2,<3
      - tables>=3.10,<4  # for tests; the wheel brings its own HDF5, and so does not hold back h5py's
