"""Loading of the checkpoint that the authors of CFCI-Net released."""

import pickle
import re
from pathlib import Path

import torch
from torch import Tensor

from cfci_core.cases.protocol import AUTHORS_PROTOCOL
from cfci_core.errors import CfciError
from cfci_core.models.card import ModelCard
from cfci_core.network.cfci_net import CFCINet
from cfci_core.network.config import NetworkConfig
from cfci_core.network.size import count_parameters

_POSITION_EMBEDDING_KEY = "mfci.mfc.position_embedding"
_BACKBONES = ("t1", "t2", "t1ce", "flair")
_TRANSFORMERS = ("t1", "t1ce", "t2", "flair")  # swapped in their code: `t1ce_transformer` receives T2

# Applied in order, these substitutions convert a `CFCINet` state-dict key to the checkpoint's key.
_KEY_SUBSTITUTIONS = (
    *(
        (rf"^encoders\.{i}\.levels\.(\d)", rf"{modality}_backbone.conv\1_0")
        for i, modality in enumerate(_BACKBONES)
    ),
    *((rf"mfi\.modalities\.{i}", f"{modality}_transformer") for i, modality in enumerate(_TRANSFORMERS)),
    (r"(backbone.*)body\.0", r"\1conv1.conv"),
    (r"(backbone.*)body\.2", r"\1conv1.act"),
    (r"(backbone.*)body\.3", r"\1conv2.conv"),
    (r"^scff\.(\d)", r"enc\1_smef"),
    (r"select\.0", "msm1"),
    (r"select\.1", "msm2"),
    (r"(msm\d)\.(spatial|channel)", r"\1.\2_conv"),
    (r"(msm\d)\.norm", r"\1.groupnorm"),
    *((rf"refine\.{i}\.0", f"conv.conv{i + 1}.conv.conv") for i in (0, 1)),
    *((rf"refine\.{i}\.1", f"conv.conv{i + 1}.norm") for i in (0, 1)),
    (r"spatial\.body\.0", "restnet.conv1"),
    (r"spatial\.body\.2", "restnet.conv2"),
    (r"spatial\.shortcut", "restnet.identity_mapping"),
    (r"(restnet\.\w+)\.0", r"\1.conv"),
    (r"(restnet\.\w+)\.1", r"\1.norm"),
    (r"position$", "position_embedding"),
    (r"sequence\.1", "layer_norm"),
    (r"sequence\.2", "linear"),
    (r"norms\.(\d)", r"layers.\1.layernorm"),
    (r"(qkv|out)s\.(\d)", r"layers.\2.attention.\1"),
    (r"mfi\.to_(\w)", r"linear_\1"),
    (r"(linear_\w\.2|mlp)\.0", r"\1.linear1"),
    (r"(linear_\w\.2|mlp)\.3", r"\1.linear2"),
    (r"(mfi\.layers\.\d)\.(qk|v|mlp)\b", r"\1.mfi_\2"),
    (r"(mfi(\.layers\.\d)?)\.norm", r"\1.layernorm"),
    (r"^bottom", "conv_bottom"),
    (r"^decoder\.(\d)", r"conv\1_1"),
    *((rf"^up\.{i}", f"up{i + 1}") for i in range(3)),
    *((rf"^supervision\.{i}", f"convds{i + 1}") for i in range(3)),
    (r"^head", "convds0"),
    *((rf"body\.{i}\.0", f"conv{i + 1}.dwconv") for i in (0, 1)),
    *((rf"body\.{i}\.1", f"conv{i + 1}.pwconv") for i in (0, 1)),
    *((rf"body\.{i}\.3", f"conv{i + 1}.act") for i in (0, 1)),
    (r"shortcut\.0", "identity_mapping.conv"),
)


def _to_checkpoint_key(key: str) -> str:
    for pattern, replacement in _KEY_SUBSTITUTIONS:
        key = re.sub(pattern, replacement, key)
    return key


def _list_unused_keys(used_keys: set[str]) -> set[str]:
    """Return the keys of the tensors that the checkpoint contains but that never affect the output."""
    unused_keys = {"conv_bottom.identity_mapping.conv.weight", "conv_bottom.identity_mapping.act.weight"}
    for key in used_keys:
        if key.endswith("identity_mapping.conv.weight") and "restnet" not in key:
            unused_keys.add(key.replace(".conv.weight", ".act.weight"))
        if "backbone" in key and key.endswith("conv2.conv.weight"):
            unused_keys.add(key.replace("conv2.conv", "conv2.act"))
    for modality in _TRANSFORMERS:
        for layer in ("layers.3.attention.out", "layernorm"):
            unused_keys |= {f"mfci.{modality}_transformer.{layer}.{part}" for part in ("weight", "bias")}
    return unused_keys


def _load_state_dict(path: Path) -> dict[str, Tensor]:
    """Load the checkpoint's tensors without running pickled code, and strip any `module.` prefix."""
    try:
        checkpoint = torch.load(path, "cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise CfciError(
            f"Cannot load {path}: it is damaged, or holds objects other than tensors. "
            f"Those could run code, so it is refused."
        ) from error
    except Exception as error:  # torch propagates arbitrary exceptions from a corrupt stream
        raise CfciError(f"Cannot load {path}: it is damaged, or is not a checkpoint") from error
    state_dict = checkpoint.get("net") if isinstance(checkpoint, dict) else None
    if not isinstance(state_dict, dict) or not all(
        isinstance(tensor, Tensor) for tensor in state_dict.values()
    ):
        raise CfciError(f"Cannot load {path}: expected a dict of tensors under the key 'net'")
    return {str(key).removeprefix("module."): tensor for key, tensor in state_dict.items()}


def read_checkpoint(path: Path) -> tuple[ModelCard, dict[str, Tensor]]:
    """Read the authors' checkpoint at `path`.

    Returns:
        A model card, and the tensors under the state-dict keys of `CFCINet`.

    Raises:
        CfciError: If the file is corrupt or contains objects other than tensors, or if a tensor is missing,
            unexpected or of the wrong shape.
    """
    checkpoint = _load_state_dict(path)
    token_count = (
        checkpoint[_POSITION_EMBEDDING_KEY].numel() / 384 if _POSITION_EMBEDDING_KEY in checkpoint else 16**3
    )
    config = NetworkConfig(token_grid=min(max(round(token_count ** (1 / 3)), 2), 64))
    state_dict = CFCINet(config).state_dict()
    key_map = {_to_checkpoint_key(key): key for key in state_dict}
    expected_keys = key_map.keys() | _list_unused_keys(set(key_map))
    mismatches = {
        "lacks": expected_keys - checkpoint.keys(),
        "has the unexpected": checkpoint.keys() - expected_keys,
        "has the wrong shape for": {
            key
            for key in key_map.keys() & checkpoint
            if checkpoint[key].shape != state_dict[key_map[key]].shape
        },
    }
    for description, keys in mismatches.items():
        if keys:
            suffix = f" and {len(keys) - 1} more" if len(keys) > 1 else ""
            raise CfciError(f"Cannot load {path}: it {description} tensor {min(keys)}{suffix}")
    card = ModelCard(
        name=path.stem,
        description="A checkpoint in the layout of the authors' CFCI-Net",
        network=config,
        protocol=AUTHORS_PROTOCOL.model_copy(update={"window": config.fixed_input_size}),
        parameters=count_parameters(config),
    )
    return card, {key: checkpoint[checkpoint_key] for checkpoint_key, key in key_map.items()}
