"""Converting boosted trees to and from XGBoost's JSON format.

XGBoost follows the node and feature indices in that JSON without checking them, so stored trees are
validated before they are loaded.
"""

import json

import numpy as np
import xgboost

from solvemeter.analysis.models.store import Fields
from solvemeter.analysis.models.threads import ONE_THREAD

_LEAF = -1
_NODE_ARRAYS = "split_conditions default_left base_weights loss_changes sum_hessian split_type"


def trees_as_fields(booster: xgboost.Booster) -> Fields:
    """Return boosted trees as the JSON object that a saved model stores."""
    return json.loads(booster.save_raw("json"))


def trees_from_fields(fields: Fields) -> xgboost.Booster:
    """Load stored boosted trees, or raise `ValueError` unless they are valid regression trees."""
    shape, booster = (fields["learner"][key] for key in ("learner_model_param", "gradient_booster"))
    model, trees = booster["model"], booster["model"]["trees"]
    features = int(shape["num_feature"])
    _require(
        booster["name"] == "gbtree",
        (int(shape["num_class"]), int(shape["num_target"])) == (0, 1),
        int(model["gbtree_model_param"]["num_trees"]) == len(trees),
        int(model["gbtree_model_param"]["num_parallel_tree"]) == 1,
        model["tree_info"] == [0] * len(trees),
        model["iteration_indptr"] == [*range(len(trees) + 1)],
        [tree["id"] for tree in trees] == [*range(len(trees))],
        not any(model.get("cats", {}).values()),
    )
    for tree in trees:
        _require_tree(tree, features)
    return xgboost.Booster(ONE_THREAD, model_file=bytearray(json.dumps(fields).encode()))


def _require_tree(tree: Fields, features: int) -> None:
    """Raise `ValueError` unless the stored arrays form a binary tree with valid numeric splits.

    Each node except the root must be the child of an earlier node. `features` is the number of the
    model's inputs.
    """
    names = "left_children", "right_children", "parents", "split_indices"
    left, right, parents, splits = indices = np.array([tree[name] for name in names])
    count, sizes = len(left), {key: int(size) for key, size in tree["tree_param"].items()}
    _require(
        indices.dtype.kind == "i",
        (sizes["num_nodes"], sizes["num_deleted"], sizes["num_feature"]) == (count, 0, features),
        sizes["size_leaf_vector"] in (0, 1),
        all(len(tree[name]) == count for name in _NODE_ARRAYS.split()),
        not any(tree["split_type"]),
        not any(value for name, value in tree.items() if name.startswith("categories")),
    )
    forks = np.flatnonzero(left != _LEAF)
    _require(
        np.array_equal(np.flatnonzero(right != _LEAF), forks),
        np.array_equal(np.sort(left[forks]), np.arange(1, count, 2)),
        np.array_equal(right[forks], left[forks] + 1),
        count % 2 == 1 and all(left[forks] > forks),
        all((splits >= 0) & (splits < features)),
    )
    _require(
        parents[0] in (_LEAF, 2**31 - 1),
        all(parents[left[forks]] == forks) and all(parents[right[forks]] == forks),
        np.isfinite(np.array(tree["split_conditions"], float)).all(),
    )


def _require(*conditions: object) -> None:
    if not all(conditions):
        raise ValueError("the trees are damaged")
