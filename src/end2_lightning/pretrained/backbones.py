"""Pretrained text and image encoders, which map a batch of encoded inputs to embeddings [B, E].

An encoder is built from a `BackboneDescription` with random weights, and includes its model's preprocessing.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from end2_lightning.pretrained import hub
from end2_lightning.pretrained.pooling import POOLING_FUNCTIONS, build_post_pooling_layer
from end2_lightning.pretrained.text_reader import TextReader, group_by_length
from end2_lightning.pretrained.token_windows import TokenWindows
from end2_lightning.utils.devices import move_to_device
from end2_lightning.utils.named_inputs import Named
from end2_lightning.utils.signatures import get_parameters

# Each `*_LR_FACTOR` is a backbone's learning rate as a fraction of the head's. `TOP_*` applies under `tune=top`.
TEXT_LR_FACTOR = 0.01
TOP_TEXT_LR_FACTOR = 0.04
# Above this number of trainable parameters, the factor of a text model decreases with their square root.
REFERENCE_TEXT_PARAMETER_COUNT = 1e7
# Networks with batch norm tolerate far higher learning rates than vision transformers do.
BATCH_NORM_LR_FACTOR = 0.2
VISION_LR_FACTOR = 0.004
# Under `tune=top` the batch norm statistics are frozen, and so do not stabilize training.
TOP_BATCH_NORM_LR_FACTOR = 0.1
TOP_VISION_LR_FACTOR = 0.02
# A training batch with more tokens uses activation checkpointing.
MAX_TOKENS_WITHOUT_CHECKPOINTING = 8192

StateDict = dict[str, Tensor]


class BackboneEncoder(nn.Module):
    """Holds a backbone as `model`, and saves and loads its weights under the names of its original checkpoint.

    transformers uses other names for them in memory, and those change between its releases.
    """

    model: Any

    def __init__(self) -> None:
        super().__init__()
        self.register_state_dict_post_hook(_rename_after_saving)
        self.register_load_state_dict_pre_hook(_rename_before_loading)

    @cached_property
    def stored_names(self) -> dict[str, str]:
        """The checkpoint's name of each weight by its in-memory name, where the two differ."""
        from transformers import PreTrainedModel
        from transformers.core_model_loading import revert_weight_conversion

        if not isinstance(self.model, PreTrainedModel):
            return {}

        state = self.model.state_dict()
        checkpoint_state = revert_weight_conversion(self.model, dict(state))
        names_by_tensor_id = {id(weight): name for name, weight in checkpoint_state.items()}
        stored_names = {}
        for name, weight in state.items():
            stored_name = names_by_tensor_id.get(id(weight), name)
            if stored_name != name:
                stored_names[name] = stored_name
        return stored_names


def _rename_after_saving(
    encoder: BackboneEncoder, state: StateDict, prefix: str, *_: object
) -> None:
    _rename_keys(state, f"{prefix}model.", encoder.stored_names)


def _rename_before_loading(
    encoder: BackboneEncoder, state: StateDict, prefix: str, *_: object
) -> None:
    in_memory_names = {stored_name: name for name, stored_name in encoder.stored_names.items()}
    _rename_keys(state, f"{prefix}model.", in_memory_names)


def _rename_keys(state: StateDict, prefix: str, new_names: Mapping[str, str]) -> None:
    """Rename the keys of `state` under `prefix` to `new_names`, in place and in the same order."""
    new_keys = {prefix + old: prefix + new for old, new in new_names.items()}
    entries = list(state.items())
    state.clear()
    for key, weight in entries:
        state[new_keys.get(key, key)] = weight


class TextEncoder(BackboneEncoder):
    """Maps `input_ids` and `attention_mask` [B, T] to embeddings [B, E]. A long text is split into `TokenWindows`.

    Args:
        backbone: The result of `describe_backbone` for a text model.
    """

    def __init__(self, backbone: Mapping[str, Any]) -> None:
        super().__init__()
        full_model = hub.build_model_from_config(backbone["config"])
        self.model = _select_encoder(full_model, "text_model")
        pad_token_id = getattr(self.model.config, "pad_token_id", None)
        self.pad_token_id: int = 0 if pad_token_id is None else pad_token_id

        self.pooling_modes = backbone.get("pooling", ["mean"])
        self.layer_configs = backbone.get("layers", [])
        self.layers = nn.Sequential(*map(build_post_pooling_layer, self.layer_configs))

        reader = TextReader(tokenizer=backbone["tokenizer"])
        prefix_length, suffix_length = reader.special_token_counts
        self.windows = TokenWindows(
            size=reader.window_size,
            prefix_length=prefix_length,
            suffix_length=suffix_length,
            ending_length=backbone.get("ending", 0),
        )

        # Fine-tuning would update only the embeddings of the training tokens, and separate them from all others.
        for module in self.model.modules():
            if isinstance(module, nn.Embedding):
                module.requires_grad_(False)

    def load_pretrained(self, directory: Path) -> None:
        """Load the weights of the transformer and of its dense layers from the model's `directory`."""
        _load_transformer_weights(self.model, "text_model", directory)
        for layer, layer_config in zip(self.layers, self.layer_configs, strict=True):
            if not isinstance(layer, nn.Sequential):
                continue
            weights = load_file(directory / layer_config["path"] / "model.safetensors")
            state = {name.removeprefix("linear."): weight for name, weight in weights.items()}
            layer[0].load_state_dict(state)

    def get_default_lr_factor(self, only_top: bool) -> float:
        """Return the backbone's learning rate as a fraction of the head's. `only_top` means `tune=top`."""
        trainable_weights = [weight for weight in self.parameters() if weight.requires_grad]
        parameter_count = sum(weight.numel() for weight in trainable_weights)
        size_factor = (REFERENCE_TEXT_PARAMETER_COUNT / parameter_count) ** 0.5
        base_factor = TOP_TEXT_LR_FACTOR if only_top else TEXT_LR_FACTOR
        return base_factor * min(1.0, size_factor)

    def forward(self, inputs: Named) -> Tensor:
        tokens, mask, is_used = self.windows.split_tokens(
            inputs["input_ids"], inputs["attention_mask"]
        )
        if torch.compiler.is_compiling():
            embeddings = self._embed_windows(tokens, mask)
            return self.windows.pool_embeddings(embeddings, is_used)

        device = next(self.parameters()).device
        embeddings = self._embed_in_length_groups(tokens, mask, device)
        return self.windows.pool_embeddings(embeddings, move_to_device(is_used, device))

    def _embed_in_length_groups(self, tokens: Tensor, mask: Tensor, device: torch.device) -> Tensor:
        """Embed windows [W, L] as [W, E] on `device`, in groups of similar length to minimize padding."""
        lengths = mask.sum(1).cpu().numpy()
        embed: Callable[[Tensor, Tensor], Tensor] = self._embed_windows
        if self.training and lengths.sum() > MAX_TOKENS_WITHOUT_CHECKPOINTING:
            embed = partial(checkpoint, self._embed_windows, use_reentrant=False)

        groups = group_by_length(lengths, device.type)
        group_embeddings = []
        for indices in groups:
            max_length = lengths[indices].max()
            group_tokens = move_to_device(tokens[indices, :max_length], device)
            group_mask = move_to_device(mask[indices, :max_length], device)
            group_embeddings.append(embed(group_tokens, group_mask))

        inverse_order = torch.from_numpy(np.concatenate(groups).argsort())
        return torch.cat(group_embeddings)[move_to_device(inverse_order, device)]

    def _embed_windows(self, tokens: Tensor, mask: Tensor) -> Tensor:
        """Embed `tokens` [W, L] with the attention `mask` [W, L] as [W, E], in one forward pass."""
        input_ids = tokens.masked_fill(mask == 0, self.pad_token_id)
        outputs = self.model(input_ids=input_ids, attention_mask=mask)
        states = outputs[0].float()

        pooled = []
        for mode in self.pooling_modes:
            pool = POOLING_FUNCTIONS[mode]
            pooled.append(pool(states, mask.unsqueeze(-1).float()))
        return self.layers(torch.cat(pooled, 1)).float()


class ImageEncoder(BackboneEncoder):
    """Maps scaled images [B, C, H, W] to embeddings [B, E], after resizing and normalizing them for the model.

    Args:
        backbone: The result of `describe_backbone` for an image model.
        input_shape: The shape (C, H, W) of one image.
    """

    gain: Tensor
    offset: Tensor
    height_resize_matrix: Tensor
    width_resize_matrix: Tensor

    def __init__(self, backbone: Mapping[str, Any], input_shape: Sequence[int]) -> None:
        super().__init__()
        self.config = backbone["config"]
        self.image_size = backbone["side"]
        self.is_timm = backbone["library"] == "timm"
        self.is_bgr = backbone.get("is_bgr", False)
        self._register_normalization(backbone)

        _, height, width = input_shape
        self.needs_resize = (height, width) != (self.image_size, self.image_size)
        height_matrix = _build_resize_matrix(height, self.image_size)
        width_matrix = _build_resize_matrix(width, self.image_size)
        self._register_constant("height_resize_matrix", height_matrix.T)
        self._register_constant("width_resize_matrix", width_matrix)

        if self.is_timm:
            self.model = self._create_timm_model()
        else:
            full_model = hub.build_model_from_config(self.config)
            self.model = _select_encoder(full_model, "vision_model")

        forward_parameters = get_parameters(self.model.forward)
        self.interpolates_positions = "interpolate_pos_encoding" in forward_parameters
        self.shuffles_patches = "noise" in forward_parameters

    def _register_constant(self, name: str, value: Tensor) -> None:
        self.register_buffer(name, value.contiguous(), persistent=False)

    def _register_normalization(self, backbone: Mapping[str, Any]) -> None:
        """Register `gain` and `offset`, which fuse the inverse of `data.scaling` with the model's normalization."""
        mean = torch.tensor(backbone["mean"]).view(-1, 1, 1)
        std = torch.tensor(backbone["std"]).view(-1, 1, 1)
        pixel_gain = torch.tensor(backbone["pixel_gain"]).view(-1, 1, 1)
        pixel_offset = torch.tensor(backbone["pixel_offset"]).view(-1, 1, 1)
        if self.is_bgr:
            pixel_gain = pixel_gain.flip(0)
            pixel_offset = pixel_offset.flip(0)

        offset = (pixel_offset - mean) / std
        self._register_constant("gain", pixel_gain / std)
        # Three offsets broadcast a grayscale image to RGB.
        self._register_constant("offset", offset.expand(3, 1, 1).clone())

    def _create_timm_model(self, directory: Path | None = None) -> nn.Module:
        """Create the timm model without its classifier, with the weights in `directory` or else random ones."""
        import timm

        model_name = self.config["architecture"]
        if not timm.is_model(model_name) or ":" in model_name:
            raise ValueError(f"timm has no architecture {model_name}")

        options = dict(self.config.get("model_args", {}), num_classes=0)
        if self.config["pretrained_cfg"].get("fixed_input_size"):
            options["img_size"] = self.image_size
        if directory is not None:
            model_name = f"local-dir:{directory}"
        return timm.create_model(
            model_name,
            pretrained=directory is not None,
            checkpoint_path=None,
            **options,
        )

    def load_pretrained(self, directory: Path) -> None:
        """Load the weights from the model's `directory`."""
        if self.is_timm:
            pretrained_model = self._create_timm_model(directory)
            self.model.load_state_dict(pretrained_model.state_dict())
        else:
            _load_transformer_weights(self.model, "vision_model", directory)

    def get_default_lr_factor(self, only_top: bool) -> float:
        """Return the backbone's learning rate as a fraction of the head's. `only_top` means `tune=top`."""
        has_batch_norm = any(isinstance(module, nn.BatchNorm2d) for module in self.modules())
        if has_batch_norm:
            return TOP_BATCH_NORM_LR_FACTOR if only_top else BATCH_NORM_LR_FACTOR
        return TOP_VISION_LR_FACTOR if only_top else VISION_LR_FACTOR

    def forward(self, inputs: Tensor) -> Tensor:
        images = self._preprocess_images(inputs)
        if self.is_timm:
            return self.model(images).float()

        options: dict[str, bool | Tensor] = {}
        if self.interpolates_positions:
            options["interpolate_pos_encoding"] = True
        if self.shuffles_patches:
            # A masked autoencoder sorts its patches by `noise`, which is random by default.
            patch_count = (self.image_size // self.model.config.patch_size) ** 2
            patch_order = torch.arange(patch_count, device=images.device).float()
            options["noise"] = patch_order.expand(images.shape[0], -1)

        outputs = self.model(pixel_values=images, **options)
        states = outputs[0].float()
        if states.ndim == 4:  # a convolutional feature map [B, E, H, W]
            return states.mean((2, 3))

        # These are the features of DINOv2's linear classifier.
        class_token = states[:, 0]
        patch_mean = states[:, 1:].mean(1)
        return torch.cat([class_token, patch_mean], 1)

    def _preprocess_images(self, images: Tensor) -> Tensor:
        """Convert scaled `images` [B, C, H, W] to the model's input [B, 3, image_size, image_size]."""
        if self.needs_resize:
            images = self.height_resize_matrix @ (images @ self.width_resize_matrix)
        if self.is_bgr:
            images = images.flip(1)
        images = images * self.gain + self.offset
        return images.contiguous(memory_format=torch.channels_last)


def _build_resize_matrix(input_size: int, output_size: int) -> Tensor:
    """Return antialiased bicubic resizing as a matrix [input_size, output_size], which all runtimes apply equally."""
    identity = torch.eye(input_size)[None, None]
    resized = functional.interpolate(
        identity, (input_size, output_size), mode="bicubic", antialias=True
    )
    return resized[0, 0]


def _select_encoder(model: Any, tower_name: str) -> Any:
    """Return the encoder of an encoder-decoder `model`, the tower `tower_name` of a multimodal one, or else `model`."""
    is_encoder_decoder = getattr(model.config, "is_encoder_decoder", False)
    if is_encoder_decoder or hasattr(model, "decoder"):
        return getattr(model, "encoder", model)
    return getattr(model, tower_name, model)


def _load_transformer_weights(model: nn.Module, tower_name: str, directory: Path) -> None:
    """Load into `model` the weights that `_select_encoder` selects from the checkpoint in `directory`."""
    from transformers import AutoModel

    options: dict[str, Any] = {
        "use_safetensors": True,
        "trust_remote_code": False,
        "dtype": torch.float32,
    }
    full_model, loading_info = AutoModel.from_pretrained(
        directory, output_loading_info=True, **options
    )
    encoder_state = _select_encoder(full_model, tower_name).state_dict(keep_vars=True)
    full_state = full_model.state_dict(keep_vars=True)

    # The checkpoint may lack a decoder or a pooler, which are not used here.
    required_ids = {id(weight) for name, weight in encoder_state.items() if "pooler" not in name}
    for name in sorted(loading_info["missing_keys"]):
        if id(full_state.get(name)) in required_ids:
            raise ValueError(f"its weights lack {name}")
    model.load_state_dict(encoder_state)
