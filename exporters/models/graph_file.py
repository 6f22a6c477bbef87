"""Locate the user's ONNX file, locally or on the hub, and list the files that make up its identity."""

from collections.abc import Sequence
from pathlib import Path

from exporters.models import checkpoint, identity
from exporters.models.layout import CONFIG_FILE_PATTERNS, CONFIG_FILENAME
from exporters.spec import ModelError


def locate_graph(name: str, hub: checkpoint.HubOptions) -> Path:
    """Return the path of the ONNX file `name`. A hub file is named like `owner/model/onnx/model.onnx`.

    A symlink is not resolved, because the external data and config files are looked up next to the link.
    """
    local_path = Path(name).expanduser()
    if local_path.is_file():
        return local_path.absolute()
    parts = name.split("/", 2)
    if len(parts) < 3 or local_path.is_absolute() or name.startswith((".", "~")) or Path(parts[0]).exists():
        raise ModelError(f"there is no file {name}")
    return checkpoint.download_hub_file("/".join(parts[:2]), parts[2], hub)


def get_config_directory(graph_path: Path) -> Path:
    """Return the directory of the graph's config and tokenizer: its own, or the parent of a directory named onnx."""
    is_in_parent = graph_path.parent.name == "onnx" and not (graph_path.parent / CONFIG_FILENAME).is_file()
    return graph_path.parents[1] if is_in_parent else graph_path.parent


def list_graph_files(graph_path: Path, external_data_names: Sequence[str], include_config: bool) -> list[Path]:
    """Return the graph, its external data files and, with `include_config`, its config and tokenizer files."""
    for name in external_data_names:
        if not (graph_path.parent / name).is_file():
            raise ModelError(
                f"{graph_path.name} stores weights in {name}, which is not in its directory: copy that file too"
            )
    directory = get_config_directory(graph_path)
    config_files = (
        identity.find_matching_files(directory, CONFIG_FILE_PATTERNS)
        if include_config and (directory / CONFIG_FILENAME).is_file()
        else []
    )
    return [graph_path, *(graph_path.parent / name for name in external_data_names), *config_files]
