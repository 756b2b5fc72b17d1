"""An emulated rank may download models, but must not upload its made-up losses and weights."""

import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock

from shardlab.emulator.import_hooks import patch_on_import
from shardlab.trace.patching import around

_OFF = {
    "WANDB_MODE": "disabled",
    "COMET_START_ONLINE": "0",
    "COMET_MODE": "OFFLINE",
    "NEPTUNE_MODE": "disabled",
    "CLEARML_OFFLINE_MODE": "1",
    "SWANLAB_MODE": "disabled",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
# These can be turned on again in code, so their functions are replaced by ones that do nothing.
_DISABLED = {
    "comet_ml": ("start", "Experiment", "ExistingExperiment"),
    "neptune": ("init_run",),
    "neptune_scale": ("Run",),
    "clearml": ("Task",),
    "swanlab": ("init", "log", "finish"),
    "trackio": ("init", "log", "finish"),
}


def _hub_cache() -> Path:
    """Where huggingface_hub keeps its downloads, by its own rules."""
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    home = Path(os.environ.get("HF_HOME") or caches / "huggingface")
    named = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE")
    return Path(named or home / "hub").expanduser()


def mirror_downloads(scratch: Path) -> None:
    """Make a writable Hugging Face cache in `scratch`, with links to the files in the user's."""

    def link(source: str, target: str) -> None:
        is_rewritten = not {"blobs", "snapshots"} & {*Path(source).parts}
        (shutil.copyfile if is_rewritten else os.symlink)(source, target)

    skipped = shutil.ignore_patterns(".locks", "*.incomplete")
    with suppress(OSError):  # there is none, or a part of it cannot be read
        shutil.copytree(_hub_cache().resolve(), scratch / "hub", True, skipped, link)


def redirect(scratch: Path, note: Callable[[str], None]) -> None:
    """Send this process's downloads to `scratch`, and turn off the common loggers and uploads."""
    caches = {"HF_HUB_CACHE": "hub", "HF_XET_CACHE": "xet", "HF_MODULES_CACHE": "modules"}
    caches = {name: str(scratch / folder) for name, folder in caches.items()}
    os.environ.update(_OFF | caches)

    def disable(names: tuple[str, ...], owner: Any) -> None:
        note(f"{owner.__name__} is turned off")
        for name in names:
            setattr(owner, name, MagicMock())

    def disable_wandb(wandb: Any) -> None:
        """Its own disabled mode keeps `wandb.config`, which scripts read back."""

        @around(wandb, "init", hide=False)
        def init(original: Any, *args: Any, **kwargs: Any) -> Any:
            note("wandb is turned off")
            return original(*args, **kwargs | {"mode": "disabled"})

        wandb.login = MagicMock()

    def disable_mlflow(mlflow: Any) -> None:
        verbs = "set_", "log_", "start_", "end_", "create_", "register_", "autolog", "MlflowClient"
        disable(tuple(name for name in dir(mlflow) if name.startswith(verbs)), mlflow)
        mlflow.tracking.MlflowClient = mlflow.client.MlflowClient = mlflow.MlflowClient

    def stop_uploads(api: Any) -> None:
        def skip(*args: Any, **kwargs: Any) -> Any:
            note("nothing is uploaded to the Hugging Face Hub")
            return MagicMock()

        verbs = ("create_", "upload_", "delete_", "preupload_", "update_", "move_", "super_squash")
        for name in (name for name in vars(api.HfApi) if name.startswith(verbs)):
            for owner in api.HfApi, api:
                setattr(owner, name, skip)

    patches: dict[str, Callable[[Any], None]] = {
        **{name: partial(disable, functions) for name, functions in _DISABLED.items()},
        "wandb": disable_wandb,
        "mlflow": disable_mlflow,
        "huggingface_hub.hf_api": stop_uploads,
        "huggingface_hub.constants": lambda constants: vars(constants).update(caches),
    }
    patch_on_import(patches)
