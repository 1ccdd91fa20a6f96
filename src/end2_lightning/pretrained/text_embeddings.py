"""Embed a table's free-text column with the frozen pretrained encoder that `data.text_encoder` names."""

from functools import partial
from importlib.util import find_spec

import numpy as np
import torch

from end2_lightning import registry
from end2_lightning.cache.keys import STAGE_VERSIONS, compute_digest
from end2_lightning.cache.store import Cache, CacheEntry
from end2_lightning.models.factory import Architecture
from end2_lightning.pretrained.network import PretrainedNetwork
from end2_lightning.pretrained.text_input import TextInputKind, TextSource
from end2_lightning.pretrained.text_reader import TextReader
from end2_lightning.tabular.preprocessing import EmbedFunction
from end2_lightning.utils import console, diagnostics
from end2_lightning.utils.errors import UserError

# The first model is for English texts, and the second for other languages.
DEFAULT_ENCODER = "intfloat/e5-small-v2|sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
# With fewer texts, held-out rows could not show whether the encoder helps.
MIN_TEXT_COUNT = 500


def create_embedding_function(name: str | None, cache: Cache | None) -> EmbedFunction | None:
    """Create the function that maps N texts to embeddings [N, E].

    Args:
        name: The value of `data.text_encoder`. `auto` uses `DEFAULT_ENCODER` if it is available.
        cache: Stores the embeddings across runs.

    Returns:
        The function, or None if `name` is empty, or is `auto` and the extra `pretrained` is not installed.
    """
    if not name:
        return None
    if name != "auto":
        return TextEmbedder(name, cache).embed_texts
    if find_spec("transformers") and find_spec("timm"):
        return TextEmbedder(DEFAULT_ENCODER, cache).try_embed_texts
    return None


class TextEmbedder:
    """Embeds each text once, even if several cross-validation folds contain it.

    The texts of the first call determine the backbone and its windows.

    Args:
        name: A pretrained model, or alternatives as `A|B`.
        cache: Stores the embeddings across runs.
    """

    def __init__(self, name: str, cache: Cache | None) -> None:
        self.name = name
        self.cache = cache
        self.embeddings_by_text: dict[str, np.ndarray] = {}
        self.architecture: Architecture | None = None

    def try_embed_texts(self, texts: list[str]) -> np.ndarray | None:
        """Return `embed_texts(texts)`, or None if there are fewer than `MIN_TEXT_COUNT` or the model is unavailable."""
        if len(texts) < MIN_TEXT_COUNT:
            return None
        try:
            return self.embed_texts(texts)
        except UserError as error:
            diagnostics.emit_note(
                "no_text_encoder", f"The texts are learned without a pretrained encoder: {error}"
            )
            return None

    def embed_texts(self, texts: list[str]) -> np.ndarray:
        """Return the embeddings [N, E] of `texts`."""
        new_texts = [text for text in texts if text not in self.embeddings_by_text]
        if new_texts:
            entry = self._get_or_compute_entry(TextSource(new_texts))
            embeddings = entry.tensors["embeddings"].numpy()
            self.embeddings_by_text.update(zip(new_texts, embeddings, strict=True))
        return np.stack([self.embeddings_by_text[text] for text in texts])

    def _get_or_compute_entry(self, source: TextSource) -> CacheEntry:
        if self.architecture is None:
            spec = {registry.TARGET: "pretrained", "name": self.name, "tune": "head"}
            input_kind = TextInputKind(TextReader())
            self.architecture = Architecture.from_data(
                spec, "data.text_encoder", input_kind, source.sample, 1
            )

        compute_entry = partial(_compute_embeddings, self.architecture, source)
        if not self.cache:
            return compute_entry()

        backbone = self.architecture.spec["backbone"]
        key = compute_digest("table texts", backbone, source, STAGE_VERSIONS["outputs"])
        cache_directory = self.cache.get_directory("outputs", key)
        return cache_directory.get_or_compute("all", compute_entry)


@torch.no_grad()
def _compute_embeddings(architecture: Architecture, source: TextSource) -> CacheEntry:
    network = architecture.build_network().eval()
    assert isinstance(network, PretrainedNetwork)
    network.load_pretrained()

    input_kind = architecture.input_kind
    description = f"Embedding with {architecture.spec['name']}"
    embeddings = []
    with console.create_progress_bar(description, len(source)) as progress_bar:
        for chunk in source.split(input_kind.get_chunk_size()):
            embeddings.append(network.encoder(input_kind(chunk)))
            progress_bar.update(len(chunk))
    return CacheEntry({"embeddings": torch.cat(embeddings)}, {})
