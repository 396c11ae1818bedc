wrappers = custom_target(
  input: 'write_wrappers.py',
  depend_files: ['calls.py', 'codes.txt'],
  output: ['wrappers.c', 'codes.h'],
  command: [py, '@INPUT@', '@OUTPUT@'],
)

shared_module(
  'solvemeter_interposer',
  'native/bursts.c', 'native/contexts.c', 'native/control.c', 'native/counters.c',
  'native/definitions.c', 'native/descriptors.c',
  'native/hidden_child.c', 'native/instruments.c', 'native/journal.c', 'native/launchers.c',
  'native/log.c', 'native/mpi_library.c', 'native/polls.c', 'native/preload.c',
  'native/redirect.c', 'native/requests.c', 'native/sites.c', 'native/sizes.c',
  'native/termination.c', 'native/threads.c', 'native/traced_counters.c', 'native/transfers.c',
  'native/frames.c', 'native/libraries.c', 'native/python_frames.c', 'native/sampler.c',
  'native/gaps.c', 'native/openmp.c', 'native/teams.c',
  wrappers,
  include_directories: 'native',
  c_args: '-D_GNU_SOURCE',
  gnu_symbol_visibility: 'hidden',
  dependencies: [
    dependency('dl'), dependency('threads'), meson.get_compiler('c').find_library('rt'),
  ],
  install: true,
  install_dir: py.get_install_dir() / 'solvemeter/harness/interception',
)
