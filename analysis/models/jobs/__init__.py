"""The job model, which predicts a job's runtime, energy and power from its settings.

Start at `predictor.py`, the model that `train jobs` saves and `predict jobs` loads. `training.py`
selects the jobs to learn from, `cost_model.py` fits their costs, and `scope.py` decides which jobs
get a prediction. docs/explanation/predictions.md explains the method.
"""
