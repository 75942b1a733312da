"""A folder that onnxruntime-genai's builder wrote."""

import os
from pathlib import Path

from sennit.checkpoint.config import Config
from sennit.checkpoint.files import is_inside, read_json
from sennit.checkpoint.weights import INDEX_FILE, SINGLE_FILE
from sennit.errors import CheckpointError

_CONFIG_FILE = "genai_config.json"


def is_export(folder: Path) -> bool:
    """Safetensors weights come first, if a folder has both."""
    has_weights = os.path.exists(folder / SINGLE_FILE) or os.path.exists(folder / INDEX_FILE)
    return os.path.exists(folder / _CONFIG_FILE) and not has_weights


class ExportConfig(Config):
    """The `model` section of genai_config.json. The graph, not the config, says what to compute."""

    def __init__(self, folder: Path) -> None:
        whole = Config(read_json(folder / _CONFIG_FILE))
        model = whole.section("model")
        super().__init__({**model.raw, "model_type": model.text("type")}, prefix="model.")
        self.search = dict(whole.section("search").raw)
        filename = model.section("decoder").text("filename")
        if not is_inside(filename):
            raise CheckpointError(
                f"{folder / _CONFIG_FILE} names {filename!r}; expected a path inside the model's folder."
            )
        self.graph_path = folder / filename
