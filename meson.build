project(
  'solvemeter', 'c', 'cython',
  meson_version: '>=1.3',
  default_options: ['buildtype=release', 'c_std=gnu11'],
)

py = import('python').find_installation(pure: false)

add_project_arguments(
  '-X', 'language_level=3,boundscheck=False,wraparound=False,cdivision=True,initializedcheck=False',
  '-X', 'auto_pickle=False',
  language: 'cython',
)

# Compiled modules find each other's declarations by their full names. An sdist lacks the links
# under src, so the build has one of its own.
packages = meson.project_build_root() / 'packages'
run_command('mkdir', '-p', packages / 'solvemeter', check: true)
foreach layer : ['kernels', 'solvers']
  source = meson.project_source_root() / layer
  run_command('ln', '-sfn', source, packages / 'solvemeter' / layer, check: true)
endforeach
cython_path = '-I' + packages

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
  'src/solvemeter/version.py',
  subdir: 'solvemeter',
)

# Git writes the commit here when it makes an archive or an sdist. A checkout has to ask Git.
commit = '$Format:%H$'
git = find_program('git', required: false)
if not commit.startswith('$')
  commit = commit.substring(0, 12)
elif git.found()
  commit = run_command(
    git, '-C', meson.project_source_root(), '--git-dir=.git',
    'describe', '--always', '--exclude=*', '--abbrev=12', '--dirty=.dirty',
    check: false,
  ).stdout().strip()
else
  commit = ''
endif
configure_file(
  input: 'src/solvemeter/commit.txt.in',
  output: 'commit.txt',
  configuration: {'COMMIT': commit},
  install_dir: py.get_install_dir() / 'solvemeter',
)

subdir('kernels')
subdir('solvers')
subdir('harness')
subdir('analysis')
subdir('benchmarks')
