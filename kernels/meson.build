threads = dependency('threads')
foreach name : [
  '_causes', '_dense', '_dependencies', '_generate', '_known', '_otf2', '_panel', '_parity',
  '_perfetto', '_products', '_replay', '_rows', '_synthetic', '_team',
]
  py.extension_module(
    name, name + '.pyx',
    cython_args: [cython_path, '--module-name=solvemeter.kernels.' + name],
    dependencies: threads,
    install: true,
    subdir: 'solvemeter/kernels',
  )
endforeach

py.extension_module(
  '_compensated', '_compensated.pyx',
  c_args: '-ffp-contract=off',
  install: true,
  subdir: 'solvemeter/kernels',
)

py.extension_module(
  '_sparse', '_sparse.pyx',
  cython_args: [cython_path, '--module-name=solvemeter.kernels._sparse'],
  c_args: '-fopenmp-simd',
  dependencies: threads,
  install: true,
  subdir: 'solvemeter/kernels',
)

py.install_sources(
  '__init__.py', '_causes.pyi', '_compensated.pyi', '_dense.pyi', '_dependencies.pyi',
  '_generate.pyi', '_known.pyi', '_otf2.pyi', '_panel.pyi', '_parity.pyi', '_perfetto.pyi',
  '_products.pyi', '_replay.pyi', '_rows.pyi', '_synthetic.pyi', 'arrays.py', 'edges.py',
  '_sparse.pyi', 'products.py',
  subdir: 'solvemeter/kernels',
  preserve_path: true,
)
