"""Randomly initialized causal language models, their PEFT adapters, and padded batches."""

import pytest
import torch

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

VOCABULARY_SIZE = 24
EOS_ID = 1
CONTEXT_LENGTH = 32
WORDS = "<unk> <eos> my card is lost late new the a where why how pay fee bank dog cat sun rain runs sleeps red big"


def build_causal_model(architecture="gpt2", seed=0, vocabulary_size=VOCABULARY_SIZE):
    """Return GPT-2, with absolute positions and dropout, or Gemma 2, with rotary positions and capped logits."""
    options = {
        "vocab_size": vocabulary_size,
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "max_position_embeddings": CONTEXT_LENGTH,
        "initializer_range": 0.3,
        "bos_token_id": EOS_ID,
        "eos_token_id": EOS_ID,
        "pad_token_id": EOS_ID,
    }
    if architecture == "gemma2":
        options |= {
            "intermediate_size": 16,
            "num_key_value_heads": 2,
            "head_dim": 8,
            "final_logit_softcapping": 2.0,
        }
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(architecture, **options)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def build_lora_config(**options):
    """Return the config of an adapter on GPT-2 whose random initial weights change the outputs."""
    return peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=2,
        target_modules=["c_attn", "c_fc"],
        fan_in_fan_out=True,
        init_lora_weights=False,
        **options,
    )


def build_lora_members(member_count=3):
    """Return one PEFT model with an adapter for each member."""
    model = peft.get_peft_model(build_causal_model(), build_lora_config(), "member0")
    for index in range(1, member_count):
        model.add_adapter(f"member{index}", build_lora_config())
    return model


def draw_sequences(count, seed=0, max_length=9):
    """Return `count` sequences of 2 to `max_length` tokens, without the EOS token."""
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(2, max_length + 1, (count,), generator=generator)
    return [torch.randint(2, VOCABULARY_SIZE, (length,), generator=generator) for length in lengths]


def pad_sequences(sequences, side="right"):
    """Return the batch of `sequences`, as a tokenizer and a collator of Transformers build it."""

    def pad(tensors, value):
        return torch.nn.utils.rnn.pad_sequence(tensors, True, value, side)

    return {
        "input_ids": pad(sequences, EOS_ID),
        "attention_mask": pad([torch.ones_like(sequence) for sequence in sequences], 0),
        "labels": pad(sequences, -100),
    }


def save_pretrained_model(directory):
    """Write GPT-2 and a tokenizer of `WORDS` to `directory`."""
    import tokenizers

    vocabulary = {word: index for index, word in enumerate(WORDS.split())}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    wrapper = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<eos>")
    wrapper.save_pretrained(directory)
    build_causal_model().save_pretrained(directory)
