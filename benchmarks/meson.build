py.install_sources(
  'package_root/__init__.py',
  'package_root/__main__.py',
  'package_root/py.typed',
  subdir: 'solvemeter',
)

py.install_sources(
  '__init__.py',
  subdir: 'solvemeter/benchmarks',
  preserve_path: true,
)
