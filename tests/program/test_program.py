"""Recording a model, which needs no weights and runs nothing."""

import dataclasses
import shutil
from pathlib import Path

import pytest

from sennit import CheckpointError, fingerprint
from sennit.checkpoint import Checkpoint
from sennit.layers.linear import Linear
from sennit.load.loader import design
from sennit.options import EngineOptions
from sennit.program import ops
from sennit.program.recorder import Recorder
from sennit.weights.scope import Scope
from tests.support.checkpoints import checkpoint


def blueprint_of(family):
    return design(Checkpoint.open(checkpoint(family)).config, {}, EngineOptions())


def programs_of(family):
    blueprint = blueprint_of(family)
    recorder = Recorder(blueprint.weights.backend, 16)
    blueprint.model.forward(recorder)
    return recorder.programs()


def test_a_hybrid_has_a_second_program_that_reads_the_firsts_journals():
    assert list(programs_of("llama")) == ["main"]
    main, acceptance = programs_of("qwen3_5").values()
    assert acceptance.inputs and acceptance.inputs == main.outputs and not acceptance.head
    assert {type(op) for op in acceptance.body} == {ops.GatherPicked, ops.Convolve, ops.DeltaRule}


def test_ops_are_frozen(family):
    program = programs_of(family)["main"]
    assert isinstance(program.head[0], ops.GatherOutputs) and isinstance(program.head[-1], ops.Sample)
    for op in (*program.body, *program.head):
        with pytest.raises(dataclasses.FrozenInstanceError):
            op.label = ""


def test_a_weight_that_is_declared_twice_is_refused():
    blueprint = blueprint_of("llama")
    with pytest.raises(CheckpointError, match=r"declares the weight 'lm_head\.weight' twice"):
        Linear.fused(Scope(blueprint.weights, blueprint.layout), 72, {"lm_head": 301})


def test_the_fingerprint_follows_what_decides_bits_and_not_the_version(tmp_path, monkeypatch):
    package = shutil.copytree(Path(fingerprint.__file__).parent, tmp_path / "sennit")
    original, measure = fingerprint.build_fingerprint(), fingerprint.build_fingerprint.__wrapped__
    monkeypatch.setattr(fingerprint, "__file__", package / "fingerprint.py")
    for name in ("version.py", "cli/chat.py"):
        (package / name).write_text("")
    assert measure() == original
    (package / "layers/rotary.py").write_text("")
    edited = measure()
    monkeypatch.setattr(fingerprint, "KERNELS_FINGERPRINT", "other kernels")
    assert len({original, edited, measure()}) == 3
