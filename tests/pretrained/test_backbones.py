"""Backbones preprocess their inputs as their libraries do, and their embeddings depend on the entire input."""

import json
import threading
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
from helpers import raises_user_error
from safetensors.torch import load_file, save_file
from small_models import (
    ENGLISH_WORDS,
    MODEL_SIZES,
    build_bert_config,
    build_tokenizer,
    save_model,
    transformers,
)
from torch.nn import functional
from torch.testing import assert_close

from end2_lightning.models.factory import load_initial_weights
from end2_lightning.pretrained import hub
from end2_lightning.pretrained.backbone_selection import choose_backbone
from end2_lightning.pretrained.network import PretrainedNetwork
from end2_lightning.pretrained.text_input import TextInputKind
from end2_lightning.pretrained.text_reader import TextReader, create_text_batch

pytest.importorskip("timm")

CHINESE_TEXT = "我的卡丢了"
THAI_TEXT = "บัตรของฉันหาย"
GERMAN_TEXT = "meine karte ist gestern verloren gegangen"
HIDDEN_SIZE = MODEL_SIZES["hidden_size"]
SQUARE_SIZE = {"height": 32, "width": 32}
SHORTEST_EDGE_SIZE = {"shortest_edge": 32}
VIT_SIZES = MODEL_SIZES | {"image_size": 32, "patch_size": 8}


def load_text_network(name, texts=("the card",)):
    """Return the network `name` with its pretrained weights for the training `texts`, and its input kind."""
    input_kind = TextInputKind(TextReader())
    spec = PretrainedNetwork.infer_settings(
        {"name": name}, "net", input_kind, create_text_batch(texts)
    )
    network = PretrainedNetwork((), 2, **spec)
    network.load_pretrained()
    return network.eval(), input_kind.adapt_to_network(spec)


def embed_texts(network, input_kind, texts):
    return network.encoder(input_kind(create_text_batch(texts)))


def embed_training_texts(name, texts):
    network, input_kind = load_text_network(name, texts)
    return embed_texts(network, input_kind, texts)


def compute_token_states(model, text):
    """Return the states [T, E] that transformers computes for `text`."""
    input_ids = build_tokenizer()(text)["input_ids"]
    outputs = model.eval()(torch.tensor([input_ids]))
    return outputs.last_hidden_state[0]


def load_image_network(name):
    """Return the network `name` with its pretrained weights, for images [B, 3, 32, 32] from 0 to 1."""
    backbone = hub.describe_image_model(name) | {"pixel_gain": [1.0], "pixel_offset": [0.0]}
    network = PretrainedNetwork((3, 32, 32), 2, name, backbone)
    network.load_pretrained()
    return network.eval()


def build_text_model(family):
    match family:
        case "T5":
            config = transformers.T5Config(
                vocab_size=100, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2
            )
            return transformers.T5EncoderModel(config)
        case "GPT-2":
            config = transformers.GPT2Config(
                vocab_size=100, n_positions=16, n_embd=8, n_layer=1, n_head=2
            )
            return transformers.GPT2Model(config)
        case "RoBERTa":
            config = transformers.RobertaConfig(
                **MODEL_SIZES, vocab_size=100, max_position_embeddings=18
            )
            return transformers.RobertaModel(config)


def build_image_model_and_processor(family):
    match family:
        case "ViT":
            model = transformers.ViTModel(transformers.ViTConfig(**VIT_SIZES))
            return model, transformers.ViTImageProcessor(size=SQUARE_SIZE)
        case "DINOv2":
            model = transformers.Dinov2Model(transformers.Dinov2Config(**VIT_SIZES))
            return model, transformers.BitImageProcessor(
                size=SHORTEST_EDGE_SIZE, crop_size=SQUARE_SIZE
            )
        case "ViT-MAE":
            model = transformers.ViTMAEModel(transformers.ViTMAEConfig(**VIT_SIZES))
            return model, transformers.ViTImageProcessor(size=SQUARE_SIZE)
        case "CLIP":
            config = transformers.CLIPConfig(
                text_config=MODEL_SIZES, vision_config=VIT_SIZES, projection_dim=4
            )
            model = transformers.CLIPModel(config)
            return model, transformers.CLIPImageProcessor(
                size=SHORTEST_EDGE_SIZE, crop_size=SQUARE_SIZE
            )
        case "ConvNeXt":
            config = transformers.ConvNextConfig(num_stages=1, hidden_sizes=[4], depths=[1])
            model = transformers.ConvNextModel(config)
            return model, transformers.ConvNextImageProcessor(size=SHORTEST_EDGE_SIZE, crop_pct=1.0)


def save_image_model(directory, family):
    model, processor = build_image_model_and_processor(family)
    return save_model(directory, model, processor)


def write_sentence_transformers_files(directory, pooling_config, dense_layer):
    """Write the modules Pooling, Dense and Normalize, and the default prompt `example: `."""
    module_types = {
        "": "Transformer",
        "1_Pooling": "Pooling",
        "2_Dense": "Dense",
        "3_Normalize": "Normalize",
    }
    modules = []
    for path, module_type in module_types.items():
        modules.append({"path": path, "type": f"sentence_transformers.models.{module_type}"})

    contents = {
        "modules.json": modules,
        "1_Pooling/config.json": pooling_config,
        "2_Dense/config.json": {
            "in_features": 8,
            "out_features": 3,
            "activation_function": "torch.nn.Tanh",
        },
        "config_sentence_transformers.json": {
            "prompts": {"custom": "example: "},
            "default_prompt_name": "custom",
        },
    }
    for file_name, content in contents.items():
        path = directory / file_name
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps(content))
    save_file(dense_layer.state_dict(prefix="linear."), directory / "2_Dense" / "model.safetensors")


@pytest.fixture(scope="module")
def english_model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("english"))


@pytest.mark.parametrize(
    ("non_english_text", "non_english_count"),
    [(CHINESE_TEXT, 100), (THAI_TEXT, 13), (THAI_TEXT, 2), (GERMAN_TEXT, 20)],
)
def test_choose_backbone_falls_back_for_unsupported_language(
    english_model, non_english_text, non_english_count
):
    input_kind = TextInputKind(TextReader())
    names = [english_model, "multilingual"]
    english_texts = ["the card was lost . this is bad 👍"] * 100
    mixed_texts = [non_english_text] * non_english_count + english_texts[non_english_count:]

    assert choose_backbone(input_kind, names, create_text_batch(english_texts)) == english_model
    assert choose_backbone(input_kind, names, create_text_batch(mixed_texts)) == "multilingual"


def test_backbone_without_script_is_rejected(english_model):
    with raises_user_error(
        "unsupported_pretrained_model", match=r"50% of the training texts.*net\.name"
    ):
        load_text_network(english_model, [CHINESE_TEXT, "the card"])


def test_alternative_backbone_with_script_is_chosen(english_model, tmp_path):
    tokenizer = build_tokenizer(f"{ENGLISH_WORDS} {' '.join(CHINESE_TEXT)}")
    chinese_model = save_model(tmp_path, preprocessor=tokenizer)

    network, _ = load_text_network(f"{english_model}|{chinese_model}", [CHINESE_TEXT])

    assert network.name == chinese_model


def test_unreadable_text_is_marked_as_missing(english_model):
    unreadable_texts = [THAI_TEXT, CHINESE_TEXT, f"{CHINESE_TEXT} card"]
    readable_texts = ["the card was lost 👍", "the card", ""]
    _, input_kind = load_text_network(english_model)

    _, missing_mask = input_kind.unpack_arrays(create_text_batch(unreadable_texts + readable_texts))

    assert missing_mask.flatten().tolist() == [True, True, True, False, False, False]


@pytest.mark.parametrize("word_count", [130, 600, 70_000])
def test_long_text_embedding_depends_on_both_ends(english_model, word_count):
    middle = "the card was late " * (word_count // 4)
    texts = [f"good {middle} good", f"good {middle} bad", f"bad {middle} good", "good"]
    network, input_kind = load_text_network(english_model)

    embeddings = embed_texts(network, input_kind, texts)

    distances = (embeddings[1:3] - embeddings[0]).norm(dim=1)
    assert distances.min() > 1e-4
    assert_close(embeddings[3:], embed_texts(network, input_kind, ["good"]))


def test_long_training_texts_add_ending_embedding(english_model):
    ending = "bad " * 50
    first, second = embed_training_texts(
        english_model, ["card " * 300 + ending, "lost " * 200 + ending]
    )

    assert_close(first[HIDDEN_SIZE:], second[HIDDEN_SIZE:])
    assert not torch.allclose(first[:HIDDEN_SIZE], second[:HIDDEN_SIZE])


def test_e5_model_receives_query_prefix(tmp_path):
    model = transformers.BertModel(build_bert_config())
    name = save_model(tmp_path / "e5-small-v2", model)

    (embedding,) = embed_training_texts(name, ["the card"])

    assert_close(embedding, compute_token_states(model, "query: the card").mean(0))


@pytest.mark.parametrize(
    ("pooling_config", "pool_states"),
    [
        (
            {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False},
            lambda states: states[0],
        ),
        ({"pooling_mode_max_tokens": True}, lambda states: states.amax(0)),
        ({"pooling_mode": "lasttoken"}, lambda states: states[-1]),
    ],
)
def test_sentence_transformers_prompt_pooling_and_layers_apply(
    tmp_path, pooling_config, pool_states
):
    model = transformers.BertModel(build_bert_config())
    dense_layer = torch.nn.Linear(8, 3)
    write_sentence_transformers_files(tmp_path, pooling_config, dense_layer)

    embeddings = embed_training_texts(
        save_model(tmp_path, model), ["the card", "the card was late"]
    )

    pooled = pool_states(compute_token_states(model, "example: the card"))
    expected = functional.normalize(dense_layer(pooled).tanh(), dim=0)
    assert_close(embeddings[0], expected)


@pytest.mark.parametrize("family", ["T5", "GPT-2", "RoBERTa"])
def test_text_model_needs_no_pad_token_or_tokenizer_limit(tmp_path, family):
    model = build_text_model(family)
    name = save_model(tmp_path, model, build_tokenizer(has_pad_token=False))
    network, input_kind = load_text_network(name)

    embeddings = embed_texts(network, input_kind, ["the card", "the card was late " * 40])

    assert_close(embeddings[0], compute_token_states(model, "the card").mean(0))
    assert embeddings.isfinite().all()


@pytest.mark.parametrize(
    ("family", "size"),
    [("ViT", SQUARE_SIZE), ("MobileViT", SHORTEST_EDGE_SIZE), ("EfficientNet", SQUARE_SIZE)],
)
def test_image_preprocessing_matches_processor(tmp_path, family, size):
    processor_class = getattr(transformers, f"{family}ImageProcessor")
    processor = processor_class(size=size, crop_size=SQUARE_SIZE)
    model, _ = build_image_model_and_processor("ViT")
    encoder = load_image_network(save_model(tmp_path, model, processor)).encoder
    model_inputs = []

    def record_inputs(module, arguments, keywords):
        model_inputs.append(keywords["pixel_values"])

    encoder.model.register_forward_pre_hook(record_inputs, with_kwargs=True)
    images = torch.randint(256, (2, 3, 32, 32), dtype=torch.uint8)
    encoder(images / 255)

    expected = processor(images, return_tensors="pt")["pixel_values"]
    assert_close(model_inputs[0], expected, atol=1e-3, rtol=0)


def test_masked_autoencoder_is_deterministic_and_reads_every_patch(tmp_path):
    encoder = load_image_network(save_image_model(tmp_path, "ViT-MAE")).encoder
    # Each of the first 16 images differs from the last in one patch.
    images = torch.rand(1, 3, 32, 32).repeat(17, 1, 1, 1)
    for patch_index in range(16):
        row, column = divmod(patch_index, 4)
        images[patch_index, :, 8 * row, 8 * column] += 1

    embeddings = encoder(images)

    assert torch.equal(embeddings, encoder(images))
    is_changed = (embeddings[:16] != embeddings[16]).any(1)
    assert is_changed.all()


@pytest.mark.parametrize("family", ["ViT", "DINOv2", "ViT-MAE"])
def test_state_dict_uses_checkpoint_names_and_loads_both_namings(tmp_path, family):
    model_name = save_image_model(tmp_path, family)
    network = load_image_network(model_name)
    state = network.state_dict()
    images = torch.rand(1, 3, 32, 32)

    encoder_keys = [key for key in state if key.startswith("encoder.")]
    weight_names = {key.removeprefix("encoder.model.") for key in encoder_keys}
    assert weight_names == set(load_file(tmp_path / "model.safetensors"))

    # Earlier releases stored the in-memory names of transformers.
    legacy_state = {key: weight for key, weight in state.items() if key not in encoder_keys}
    legacy_state |= network.encoder.model.state_dict(prefix="encoder.model.")
    for weights in (state, legacy_state):
        for load_weights in (PretrainedNetwork.load_state_dict, load_initial_weights):
            restored = load_image_network(model_name).requires_grad_(False)
            for parameter in restored.parameters():
                parameter.zero_()
            load_weights(restored, weights)
            assert_close(restored.encoder(images), network.encoder(images))


@pytest.mark.parametrize("family", ["ConvNeXt", "CLIP"])
def test_every_parameter_receives_gradient_under_ddp(tmp_path, family, monkeypatch):
    network = load_image_network(save_image_model(tmp_path, family)).train()
    network.centre = torch.zeros(1)
    network.head = torch.nn.Identity()
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)

    outputs = network(torch.rand(2, 3, 32, 32))
    outputs.sum().backward()

    assert all(parameter.grad is not None for parameter in network.parameters())


@pytest.mark.parametrize(
    ("status_code", "hub_error_code", "expected_code", "expected_pattern"),
    [
        (401, "GatedRepo", "gated_model", "Accept its terms"),
        (404, "RevisionNotFound", "model_not_found", "no revision v2"),
    ],
)
def test_download_requests_revision_and_translates_hub_error(
    tmp_path, monkeypatch, status_code, hub_error_code, expected_code, expected_pattern
):
    import huggingface_hub

    requested_paths = []

    class FailingHubHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            requested_paths.append(self.path)
            self.send_response(status_code)
            self.send_header("X-Error-Code", hub_error_code)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), FailingHubHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        download_from_server = partial(
            huggingface_hub.snapshot_download,
            endpoint=f"http://127.0.0.1:{server.server_port}",
            cache_dir=tmp_path,
            token=False,
        )
        monkeypatch.setattr(huggingface_hub, "snapshot_download", download_from_server)
        try:
            with raises_user_error(expected_code, match=expected_pattern):
                hub.resolve_model_directory("someone/model@v2")
        finally:
            server.shutdown()

    assert "someone/model/revision/v2" in requested_paths[0]
