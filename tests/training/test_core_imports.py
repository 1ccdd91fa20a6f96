"""The LightningModules load only the core."""

import subprocess
import sys

# The lower layers of the import-linter contract in pyproject.toml, from `modules` down.
CORE_NAMES = {
    "modules",
    "module_arguments",
    "datamodule",
    "acceleration",
    "metrics",
    "data",
    "models",
    "tasks",
    "losses",
    "optimizers",
    "soap",
    "cache",
    "config",
    "registry",
    "utils",
}
LIST_LOADED_MODULES = "import sys; from end2_lightning import EnD2Module; print(*sys.modules)"


def test_importing_end2_module_loads_only_core_files():
    process = subprocess.run(
        [sys.executable, "-c", LIST_LOADED_MODULES], capture_output=True, text=True, check=True
    )
    submodules = [name for name in process.stdout.split() if name.startswith("end2_lightning.")]
    assert "end2_lightning.modules" in submodules
    assert [name for name in submodules if name.split(".")[1] not in CORE_NAMES] == []
