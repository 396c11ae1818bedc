py.install_sources(
  '__init__.py',
  'run_file.py',
  subdir: 'solvemeter/analysis',
  preserve_path: true,
)
