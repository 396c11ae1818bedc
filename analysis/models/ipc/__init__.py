"""The IPC model, which predicts a burst's instructions per cycle from its hardware counters.

Start at `model.py`, the model that `train ipc` saves and `predict ipc` loads. `bursts.py` reads the
data, `fit.py` fits a CPI stack and boosted trees, and `calibration.py` chooses between them and
sets the intervals. docs/explanation/predictions.md explains the method.
"""
