project(
  'solvemeter', 'c', 'cython',
  meson_version: '>=1.3',
  default_options: ['buildtype=release', 'c_std=gnu11'],
)

py = import('python').find_installation(pure: false)

add_project_arguments(
  '-X', 'language_level=3,boundscheck=False,wraparound=False,cdivision=True,initializedcheck=False',
  language: 'cython',
)

py.install_sources(
  'src/solvemeter/__init__.py',
  'src/solvemeter/__init__.pyi',
  'src/solvemeter/__main__.py',
  'src/solvemeter/errors.py',
  'src/solvemeter/flops.py',
  'src/solvemeter/hdf5_files.py',
  'src/solvemeter/locks.py',
  'src/solvemeter/py.typed',
  'src/solvemeter/text.py',
  subdir: 'solvemeter',
)

subdir('kernels')
subdir('solvers')
subdir('harness')
subdir('analysis')
subdir('benchmarks')
