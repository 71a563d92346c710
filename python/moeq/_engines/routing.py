"""moeq's rule for a router's settings, which both engines name alike."""

from moeq import _core
from moeq._torch.routing import Rule


def rule_of(
    scoring: str, groups: int | None, kept_groups: int | None, *, has_biases: bool, normalizes: bool
) -> Rule | None:
    """None if moeq's top k has no such rule, and the engine's is to stay."""
    groups, kept_groups = groups or 1, kept_groups or 1
    if kept_groups >= groups:
        groups = kept_groups = 1
    # Without biases, a group counts its best expert alone.
    most_groups = _core.MAX_EXPERT_GROUPS if has_biases else 1
    if scoring not in ("softmax", "sigmoid") or groups > most_groups:
        return None
    return Rule(scoring == "sigmoid", groups, kept_groups, bool(normalizes), 1e-20)
