py.install_sources(
  '__init__.py',
  subdir: 'solvemeter/analysis',
  preserve_path: true,
)
