"""`net=lora`: a pretrained causal model with LoRA adapters."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from end2_lightning.language.forward import CausalModel
from end2_lightning.language.members import LanguageEnsemble
from end2_lightning.language.storage import load_causal_model
from end2_lightning.pretrained import hub
from end2_lightning.utils.extras import require_extra

#: The weights of one adapter, by PEFT's names.
type AdapterWeights = Mapping[str, Tensor]

#: The update of a weight is this factor times the product of its two LoRA matrices.
LORA_SCALE = 2


@dataclass(frozen=True)
class LoraSpec:
    """A base model whose weights stay frozen, with an adapter on each linear layer except the output layer.

    Attributes:
        name: A local directory, or `REPOSITORY` or `REPOSITORY@REVISION` on the Hugging Face hub.
        rank: The rank of each adapter matrix.
        max_tokens: The maximum number of predicted tokens in a text.
    """

    name: str = "distilbert/distilgpt2"
    rank: int = 8
    max_tokens: int = 128

    def __post_init__(self) -> None:
        for key in ("rank", "max_tokens"):
            if getattr(self, key) < 1:
                raise ValueError(f"{key} must be at least 1, got {getattr(self, key)}")

    @cached_property
    def description(self) -> dict[str, Any]:
        """The revision and the config of the base model, which is downloaded if necessary."""
        require_extra("language", "data=language", "peft", "transformers")
        return hub.describe_model(self.name)

    def fingerprint(self) -> dict[str, Any]:
        """Return the values that enter a cache key."""
        return asdict(self) | self.description

    def build_model(self, seed: int, weights: AdapterWeights | None = None) -> CausalModel:
        """Return the base model with one adapter, which has `weights` or else is initialized from `seed`.

        The model is in evaluation mode: without dropout, its training depends only on `seed` and the batches.
        """
        from peft import get_peft_model, set_peft_model_state_dict

        base_model = load_causal_model(self.name, torch.float32)
        with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # PEFT detects it for each layer.
            torch.default_generator.manual_seed(seed)
            model = get_peft_model(base_model, self._build_config())
        if weights is not None:
            set_peft_model_state_dict(model, dict(weights))
        return model.eval()

    def build_ensemble(self, member_weights: Sequence[AdapterWeights]) -> LanguageEnsemble:
        """Return the ensemble of one adapter for each of `member_weights`, on a single copy of the base model."""
        from peft import set_peft_model_state_dict

        model = self.build_model(seed=0, weights=member_weights[0])
        config = model.peft_config[model.active_adapter]
        for index, weights in enumerate(member_weights[1:], start=1):
            adapter_name = f"member{index}"
            model.add_adapter(adapter_name, config)
            set_peft_model_state_dict(model, dict(weights), adapter_name)
        return LanguageEnsemble(model)

    def _build_config(self) -> Any:
        from peft import LoraConfig

        return LoraConfig(
            task_type="CAUSAL_LM",
            r=self.rank,
            lora_alpha=LORA_SCALE * self.rank,
            target_modules="all-linear",
        )


def get_adapter_weights(model: CausalModel) -> dict[str, Tensor]:
    """Return the weights of the only adapter of the PEFT `model`."""
    from peft import get_peft_model_state_dict

    return get_peft_model_state_dict(model, save_embedding_layers=False)
