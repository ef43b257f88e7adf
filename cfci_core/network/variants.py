"""The rows of the paper's Tables 3 to 6, as overrides of a `NetworkConfig`."""

from typing import Any

FULL_VARIANT = "full"
_NO_MFCI = {"mfc": False, "mfi": False}
ABLATION_TABLES: dict[str, dict[str, dict[str, Any]]] = {
    "3": {
        "baseline": {"encoders": 1, "scff": False, **_NO_MFCI},
        "parallel": {"scff": False, **_NO_MFCI},
        "parallel-mfci": {"scff": False},
        "parallel-scff": _NO_MFCI,
        FULL_VARIANT: {},
    },
    "4": {"parallel-scff": _NO_MFCI, "mfc": {"mfi": False}, "mfi": {"mfc": False}, FULL_VARIANT: {}},
    "5": {"pair-t1-t1ce": {"pairing": "t1+t1ce"}, "pair-t1-flair": {"pairing": "t1+flair"}, FULL_VARIANT: {}},
    "6": {
        **{
            f"layers-{l1}-{l2}": {"l1": l1, "l2": l2}
            for l1, l2 in ((6, 2), (6, 4), (4, 12), (4, 16), (2, 2), (6, 6))
        },
        FULL_VARIANT: {},
    },
}
