"""Open a saved model with the predictor for its format."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from end2_lightning.artifacts.language_files import find_language_model
from end2_lightning.serving.thread_options import DEFAULT_THREAD_OPTIONS, ThreadOptions
from end2_lightning.utils.errors import UserError
from end2_lightning.utils.extras import require_packages

if TYPE_CHECKING:
    from end2_lightning.language.model import LanguageModel
    from end2_lightning.serving.onnx_predictor import OnnxPredictor
    from end2_lightning.serving.torch_predictor import Predictor


def load(
    run_dir: str | os.PathLike[str], *, trust: bool = False
) -> Predictor | OnnxPredictor | LanguageModel:
    """Open a saved model. Each format imports only its own runtime. `distill` has an example.

    Args:
        run_dir: A run directory, a bundle directory, or an .onnx file that `export` wrote.
        trust: Whether to import and run code from outside this package, if the model names any.

    Returns:
        An `OnnxPredictor` for an .onnx file, a `LanguageModel` for a language model, and otherwise a `Predictor`.
    """
    language_directory = find_language_model(Path(run_dir))
    if language_directory is not None:
        require_packages(f"{run_dir}, which is a language model,", "torch", "transformers")
        from end2_lightning.language.storage import load_language_model

        return load_language_model(language_directory, trust)
    return load_predictor(Path(run_dir), trust)


def load_predictor(
    path: Path, trust: bool, thread_options: ThreadOptions = DEFAULT_THREAD_OPTIONS
) -> Predictor | OnnxPredictor:
    """Implement `load(path, trust=trust)` for a bundle or an .onnx file, which runs with `thread_options`."""
    suffix = "" if path.is_dir() else path.suffix.lower()
    if suffix == ".pt2":
        raise UserError(
            f"{path} is for torch.export.load. Name the run directory, or an .onnx file.",
            code="unsupported_run_format",
        )
    if suffix == ".onnx":
        from end2_lightning.serving.onnx_predictor import OnnxPredictor

        return OnnxPredictor.from_path(path, trust, thread_options)

    require_packages(f"{path}, which is not an .onnx file,", "torch", "safetensors")
    import torch

    from end2_lightning.serving.torch_predictor import Predictor

    if thread_options.thread_count is not None:
        torch.set_num_threads(thread_options.thread_count)
    return Predictor.from_path(path, trust)
