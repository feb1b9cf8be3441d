"""The catalogue entries of Speculative Forcing's verifiers."""

from .. import verifiers
from .catalogue import Entry, Parsers, Target, Values, add_entry, boolean

SHARED_OPTIONS: Parsers = {"smooth": boolean, "full_first_chunk": boolean}


def _training_free_defaults(target: Target) -> Values:
    return {"redundancy": target.verifier.redundancy, "stability": target.verifier.stability}


def _one_threshold(name: str, verifier: type[verifiers.Verifier]) -> Entry:
    return Entry(
        name,
        verifier,
        {"epsilon": float, **SHARED_OPTIONS},
        knobs=("epsilon",),
        defaults=lambda target: {"epsilon": target.epsilon},
        is_verifier=True,
    )


DEFAULT_ENTRY = add_entry(
    Entry(
        "training-free",
        verifiers.TrainingFree,
        {"redundancy": float, "stability": float, **SHARED_OPTIONS},
        knobs=("redundancy", "stability"),
        defaults=_training_free_defaults,
        is_verifier=True,
        has_preset_thresholds=True,
    )
)
add_entry(
    Entry(
        "learned",
        verifiers.Learned,
        {"path": str, "ratio": float, "epsilon": float, "other_weights": boolean, **SHARED_OPTIONS},
        knobs=("epsilon",),
        defaults=lambda target: {"path": target.head, "ratio": target.head_ratio, "epsilon": target.epsilon},
        required=("path",),
        is_verifier=True,
        has_preset_thresholds=True,
    )
)
add_entry(_one_threshold("oracle", verifiers.Oracle))
add_entry(_one_threshold("temporal-difference", verifiers.TemporalDifference))
add_entry(_one_threshold("channel-variance", verifiers.ChannelVariance))
add_entry(Entry("none", lambda: None))
