foreach name : [
  '_causes', '_dense', '_dependencies', '_generate', '_known', '_panel', '_parity', '_replay',
  '_otf2', '_perfetto', '_rows', '_synthetic',
]
  py.extension_module(name, name + '.pyx', install: true, subdir: 'solvemeter/kernels')
endforeach

py.extension_module(
  '_compensated', '_compensated.pyx',
  c_args: '-ffp-contract=off',
  install: true,
  subdir: 'solvemeter/kernels',
)

py.install_sources(
  '__init__.py', '_compensated.pyi', '_dense.pyi', '_generate.pyi', '_known.pyi', '_panel.pyi',
  '_causes.pyi', '_dependencies.pyi', '_replay.pyi', '_otf2.pyi', '_perfetto.pyi', 'edges.py',
  '_parity.pyi', '_rows.pyi', '_synthetic.pyi', 'arrays.py', 'panels.py', 'products.py',
  subdir: 'solvemeter/kernels',
  preserve_path: true,
)
