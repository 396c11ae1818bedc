import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from solvemeter import InputError
from solvemeter.analysis.models.ipc.model import IpcModel
from solvemeter.analysis.models.jobs.predictor import JobPredictor

from support.commands import FIXTURES

INDICES = ("left_children", "right_children", "parents", "split_indices", "split_type")


def trees_of(document):
    holder = document["model"]
    holder = holder["models"]["runtime"] if "models" in holder else holder
    return holder["trees"]["learner"]["gradient_booster"]["model"]


@pytest.mark.parametrize(("kind", "name"), [(IpcModel, "v2-ipc"), (JobPredictor, "v1-jobs")])
@given(st.sampled_from(INDICES), st.integers(0, 999), st.sampled_from([-2, 999, 2**31, 0.5, None]))
def test_an_index_that_leads_out_of_a_tree_is_refused_without_a_checksum(
    kind, name, field, node, value
):
    document = json.loads((FIXTURES / f"model-{name}.json").read_text())
    indices = trees_of(document)["trees"][-1][field]
    indices[node % len(indices)] = 1 if field == "split_type" else value
    Path("model.json").write_text(json.dumps(document))
    with pytest.raises(InputError, match="is damaged"):
        kind.load(Path("model.json"))


@pytest.mark.parametrize("fault", ["loop", "group", "place"])
def test_so_are_a_loop_and_a_tree_out_of_place(fault):
    document = json.loads((FIXTURES / "model-v2-ipc.json").read_text())
    model = trees_of(document)
    holder, key = {
        "loop": (model["trees"][0]["left_children"], 1),
        "group": (model["tree_info"], 0),
        "place": (model["trees"][0], "id"),
    }[fault]
    holder[key] = 1
    Path("model.json").write_text(json.dumps(document))
    with pytest.raises(InputError, match="is damaged"):
        IpcModel.load(Path("model.json"))


def test_a_changed_value_breaks_the_checksum_and_another_layout_does_not():
    IpcModel.load(FIXTURES / "model-v2-ipc.json").save(path := Path("model.json"))
    path.write_text(json.dumps(document := json.loads(path.read_text()), indent=1, sort_keys=True))
    assert IpcModel.load(path).applications == document["model"]["applications"]
    trees_of(document)["trees"][0]["split_conditions"][-1] += 0.01
    path.write_text(json.dumps(document))
    with pytest.raises(InputError, match="checksum does not match"):
        IpcModel.load(path)
