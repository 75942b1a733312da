import numpy as np
import pytest

from tests.support.checkpoints import edit_json, random_model, save
from tests.support.logprobs import TOLERANCE, assert_matches_transformers, random_tokens, reference_score

THETA = 500_000.0
LENGTH = 530
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 256}
SCALINGS = {
    "default": {"rope_type": "default"},
    "linear": {"rope_type": "linear", "factor": 3.0},
    "dynamic": {"rope_type": "dynamic", "factor": 2.0},
    "llama3": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 256,
    },
    "yarn": YARN,
    "yarn-untruncated": YARN | {"beta_fast": 16.0, "beta_slow": 2.0, "truncate": False},
    "yarn-attention-factor": YARN | {"attention_factor": 0.8},
    "yarn-mscale": YARN | {"mscale": 1.3, "mscale_all_dim": 0.7},
}


@pytest.mark.parametrize("scaling", SCALINGS.values(), ids=SCALINGS)
def test_every_spelling_of_a_scaling_matches_transformers(scaling, tmp_path):
    model = random_model(head_dim=40, rope_parameters=scaling | {"rope_theta": THETA})
    config = save(model, tmp_path) / "config.json"
    assert_matches_transformers(tmp_path, model, LENGTH)

    oldest = {key.replace("rope_type", "type"): value for key, value in scaling.items()}
    for old in (scaling, None if scaling["rope_type"] == "default" else oldest):
        edit_json(config, "rope_parameters", rope_theta=THETA, rope_scaling=old)
        assert_matches_transformers(tmp_path, model, LENGTH)

    # The tiny model must be sharp enough to show a setting that was ignored.
    tokens = random_tokens(LENGTH)
    unscaled = reference_score(random_model(head_dim=40), tokens)
    assert np.abs(unscaled - reference_score(model, tokens)).max() > 100 * TOLERANCE


def test_a_config_without_rotary_settings_has_theta_10000(tmp_path):
    model = random_model(rope_parameters={"rope_type": "default", "rope_theta": 10_000.0})
    edit_json(save(model, tmp_path) / "config.json", "rope_parameters")
    assert_matches_transformers(tmp_path, model)
