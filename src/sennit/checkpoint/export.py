"""A folder that onnxruntime-genai's builder wrote."""

import os
from collections.abc import Collection
from pathlib import Path

from sennit.checkpoint.config import Config
from sennit.checkpoint.files import is_inside, read_json
from sennit.checkpoint.weights import INDEX_FILE, SINGLE_FILE
from sennit.errors import CheckpointError

EXPORT_FILE = "genai_config.json"


def lists_export(names: Collection[str]) -> bool:
    """Safetensors weights come first, if a model has both."""
    return EXPORT_FILE in names and SINGLE_FILE not in names and INDEX_FILE not in names


def is_export(folder: Path) -> bool:
    return lists_export(
        [name for name in (EXPORT_FILE, SINGLE_FILE, INDEX_FILE) if os.path.exists(folder / name)]
    )


def graph_files(folder: Path, names: Collection[str]) -> list[str]:
    """The graph, and those of `names` that hold its weights: model.onnx.data, model.onnx_data_1 and so on."""
    graph = ExportConfig(folder).graph_path.relative_to(folder).as_posix()
    return sorted({graph, *(name for name in names if name.startswith(graph))})


class ExportConfig(Config):
    """The `model` section of genai_config.json. The graph, not the config, says what to compute."""

    def __init__(self, folder: Path) -> None:
        whole = Config(read_json(folder / EXPORT_FILE))
        model = whole.section("model")
        super().__init__({**model.raw, "model_type": model.text("type")}, prefix="model.")
        self.search = dict(whole.section("search").raw)
        filename = model.section("decoder").text("filename")
        if not is_inside(filename):
            raise CheckpointError(
                f"{folder / EXPORT_FILE} names {filename!r}; expected a path inside the model's folder."
            )
        self.graph_path = folder / filename
