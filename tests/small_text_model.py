"""A table of labeled texts, and a tiny local BERT whose vocabulary covers them."""

import pandas as pd
import pytest
import torch

WORDS_BY_TOPIC = {
    "food": "pizza soup bread cheese pasta salad rice cake",
    "animal": "dog cat horse tiger sheep wolf goat fox",
}
TEXT_TEMPLATES = ("{}", "the {}", "oh the {}")
TEXT_OVERRIDES = [
    "data=text",
    "data.path=texts.csv",
    "data.target=topic",
    "net.name=small",
    "auxiliary.synthetic_rows=16",
    "teacher.head_steps=60",
    "ensemble.size=2",
    "model.epochs=2",
    "control=false",
]


def _build_text_table():
    records = []
    for topic, words in WORDS_BY_TOPIC.items():
        for word in words.split():
            for template in TEXT_TEMPLATES:
                records.append((template.format(word), topic))
    return pd.DataFrame(records, columns=["message", "topic"])


TEXT_TABLE = _build_text_table()


def save_texts_and_model(directory):
    """Write `TEXT_TABLE` to texts.csv in `directory`, and the model to its subdirectory small/."""
    transformers = pytest.importorskip("transformers")
    tokenizers = pytest.importorskip("tokenizers")
    TEXT_TABLE.to_csv(directory / "texts.csv", index=False)

    words = " ".join(TEXT_TABLE["message"]).split()
    tokens = ["[PAD]", "[UNK]", *sorted(set(words))]
    vocabulary = {token: token_id for token_id, token in enumerate(tokens)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "[UNK]"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token="[PAD]", unk_token="[UNK]"
    )
    tokenizer.save_pretrained(directory / "small")

    config = transformers.BertConfig(
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=16,
        vocab_size=len(tokens),
    )
    model = transformers.BertModel(config)
    # The weights are drawn here, so that they do not depend on the version of transformers.
    generator = torch.Generator().manual_seed(0)
    for name, weights in sorted(model.state_dict().items()):
        if "LayerNorm" not in name:
            weights.normal_(0, 0.2, generator=generator)
    model.save_pretrained(directory / "small")
