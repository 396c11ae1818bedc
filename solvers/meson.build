foreach package, names : {
  'distribution': ['layout', 'transfers'],
  'elimination': [
    'back_substitution', 'catch_up', 'panel', 'pipeline', 'pivoting', 'sliced_swaps', 'swaps',
    'table', 'tournament',
  ],
}
  foreach name : names
    py.extension_module(
      name, package / name + '.pyx',
      cython_args: [cython_path, '--module-name=solvemeter.solvers.@0@.@1@'.format(package, name)],
      include_directories: '../kernels',
      install: true,
      subdir: 'solvemeter/solvers' / package,
    )
  endforeach
endforeach

py.install_sources(
  '__init__.py', 'diagnosis.py', 'factors.py', 'garbage.py', 'observer.py', 'solution.py',
  'registry.py', 'solving.py', 'workload.py',
  'distribution/__init__.py', 'distribution/collective_errors.py', 'distribution/cost_model.py',
  'distribution/dense_plan.py', 'distribution/grid.py',
  'distribution/layout.pyi', 'distribution/local_matrix.py', 'distribution/messages.py',
  'distribution/mpi.py', 'distribution/plan.py', 'distribution/shapes.py',
  'elimination/__init__.py', 'elimination/back_substitution.pyi', 'elimination/catch_up.pyi',
  'elimination/equilibration.py',
  'elimination/panel.pyi', 'elimination/pipeline.pyi', 'elimination/table.pyi',
  'methods/__init__.py', 'methods/base.py', 'methods/driver.py', 'methods/factorisation.py',
  'methods/double_copy.py', 'methods/ime.py', 'methods/ime_check.py', 'methods/lu.py',
  'methods/lu_check.py', 'methods/mixed.py', 'methods/repair.py', 'methods/row_sums.py',
  'methods/saved_matrix.py',
  'methods/one_precision.py', 'methods/refinement.py', 'methods/scalapack.py',
  'resilience/__init__.py', 'resilience/checksums.py', 'resilience/disk.py',
  'resilience/erasure.py', 'resilience/parity.py', 'resilience/process_group.py',
  'resilience/protection.py', 'resilience/recovery.py', 'resilience/schedule.py', 'resilience/ulfm.py',
  'resilience/silent_errors.py', 'resilience/weights.py',
  'systems/__init__.py', 'systems/arrays.py', 'systems/base.py', 'systems/distributed.py',
  'systems/generated.py', 'systems/hdf5.py', 'systems/loading.py', 'systems/matrix_market.py',
  'systems/poisson.py', 'systems/rhs.py', 'systems/sparse_rows.py', 'systems/stored.py',
  'own/__init__.py', 'own/finding.py', 'own/given_system.py', 'own/interface.py', 'own/workload.py',
  'sparse/__init__.py', 'sparse/cg.py', 'sparse/checkpoints.py', 'sparse/definiteness.py',
  'sparse/halo.py', 'sparse/iterate.py', 'sparse/loading.py', 'sparse/matrix.py', 'sparse/plan.py',
  'sparse/progress.py', 'sparse/reconstruction.py', 'sparse/state.py', 'sparse/verdict.py',
  'sparse/sums.py', 'sparse/workload.py',
  'verification/__init__.py', 'verification/checking.py', 'verification/projections.py',
  'verification/anomalies.py', 'verification/residuals.py', 'verification/sparse.py',
  subdir: 'solvemeter/solvers',
  preserve_path: true,
)
