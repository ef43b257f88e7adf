import json

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from cfci_core.errors import CfciError
from cfci_core.models import registry
from cfci_core.models.card import ModelCard, parse_card, read_card
from cfci_core.models.weights import load_model, save_model
from cfci_core.network.variants import ABLATION_TABLES

ABLATIONS = ABLATION_TABLES["3"] | ABLATION_TABLES["4"]


@pytest.mark.parametrize("name", ["default", *(f"ablation-{variant}" for variant in ABLATIONS)])
def test_bundled_model_meets_size_limit_and_records_training_data(name):
    model = load_model(name)
    assert registry.locate_model(name).stat().st_size <= (8e6 if name == "default" else 2.5e6)
    assert model.weights["head.out.weight"].dtype == torch.float16
    assert model.card.name == name
    assert len(model.card.training.fingerprints) >= model.card.training.cases
    assert "BraTS" in model.card.training.credit
    assert model.build_network().config == model.card.network


def test_bundled_ablations_differ_only_in_variant_settings():
    full_card = read_card(registry.locate_model("ablation-full"))
    for variant, overrides in ABLATIONS.items():
        card = read_card(registry.locate_model(f"ablation-{variant}"))
        assert card.network == full_card.network.model_copy(update=overrides)
        assert (card.training.recipe, card.training.steps) == (
            full_card.training.recipe,
            full_card.training.steps,
        )


def test_model_card_round_trips_through_save_and_load(tmp_path):
    model = load_model()
    save_model(model, tmp_path / "m.safetensors")
    assert load_model(tmp_path / "m.safetensors").card == model.card


def _build_newer_format_file(file_bytes):
    model = load_model()
    return safetensors.torch.save(model.weights, {"card": json.dumps({"format": 99})})


@pytest.mark.parametrize(
    ("corrupt_bytes", "expected_message"),
    [
        (lambda file_bytes: file_bytes[:-1000], "damaged"),
        (lambda file_bytes: b"", "damaged"),
        (lambda file_bytes: file_bytes[:-9] + bytes([file_bytes[-9] ^ 1]) + file_bytes[-8:], "checksum"),
        (lambda file_bytes: safetensors.torch.save({"a": torch.ones(1)}), "no CFCI model card"),
        (_build_newer_format_file, "newer version"),
    ],
)
def test_invalid_model_file_raises_error_with_cause(tmp_path, corrupt_bytes, expected_message):
    (tmp_path / "m.safetensors").write_bytes(corrupt_bytes(registry.locate_model("default").read_bytes()))
    with pytest.raises(CfciError, match=expected_message):
        load_model(tmp_path / "m.safetensors")


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
)


@given(st.data(), JSON_VALUES)
def test_mutated_model_card_parses_or_raises_cfci_error(data, value):
    content = node = read_card(registry.locate_model("default")).model_dump(mode="json")
    key = data.draw(st.sampled_from(sorted(node)))
    while isinstance(node[key], dict) and node[key] and data.draw(st.booleans()):
        node = node[key]
        key = data.draw(st.sampled_from(sorted(node)))
    node[key] = value
    try:
        assert parse_card(json.dumps(content), ModelCard).provenance
    except CfciError as error:
        assert str(error).startswith("it")
