"""Tiny transformers models with random weights, which replace pretrained ones and need no download."""

import string

import pytest
import torch

transformers = pytest.importorskip("transformers")
tokenizers = pytest.importorskip("tokenizers")

MODEL_SIZES = {
    "hidden_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 8,
}
ENGLISH_WORDS = "query : a the card was lost late good bad this example is ."


def build_tokenizer(words=ENGLISH_WORDS, has_pad_token=True):
    """Return a WordPiece tokenizer whose vocabulary has `words` and the letters a to z."""
    tokens = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "##a"]
    # "a" is one of the words.
    for letter in string.ascii_lowercase[1:]:
        tokens += [letter, f"##{letter}"]
    tokens += words.split()
    vocabulary = {token: token_id for token_id, token in enumerate(tokens)}

    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocabulary))
    tokenizer.normalizer = tokenizers.normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    # Each special token is paired with its index in `tokens`.
    tokenizer.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 2), ("[CLS]", 0))
    pad_token = "[PAD]" if has_pad_token else None
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token=pad_token)


def build_bert_config(**options):
    return transformers.BertConfig(**MODEL_SIZES, vocab_size=100, **options)


def save_model(directory, model=None, preprocessor=None):
    """Save `model` and its `preprocessor`, by default an English BERT, to `directory`. Return it as a model name."""
    torch.manual_seed(0)
    if model is None:
        model = transformers.BertModel(build_bert_config())
    if preprocessor is None:
        preprocessor = build_tokenizer()

    model.save_pretrained(directory)
    preprocessor.save_pretrained(directory)
    return str(directory)
