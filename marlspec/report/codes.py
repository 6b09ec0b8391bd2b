"""The problem codes, except those that a `Check` lists itself. docs/codes.md explains each."""

from __future__ import annotations

CODES = """
bad_layout bad_argument bad_state bad_file too_long untraceable
missing_env_axis missing_agent_axis swapped_axes missing_trailing_one extra_axis wrong_encoding
wrong_shape wrong_dtype wrong_device not_a_tensor unknown_key missing_key
out_of_range non_finite illegal_action empty_mask done_mismatch done_after_reset
group_shape group_map bad_bounds misplaced_flag nested_flags state_as_input
crash torchrl_refuses size_dependent carries_gradient input_mutated output_overwritten
envs_mixed reset_disturbs_others reset_incomplete episode_leak
seed_ignored broken_promise pair_transposed stale_output mask_mismatch
batch_collapsed samples_mixed mask_ignored memory_not_carried memory_not_cleared agents_as_time
broken_protocol order_dependent
differs starts_differ never_compared broken_rule
bad_plan breaking_change layout_changed checker_failed incomplete
""".split()  # noqa: SIM905
SHAPES = (
    *("missing_env_axis", "missing_agent_axis", "swapped_axes", "missing_trailing_one"),
    *("extra_axis", "wrong_shape", "size_dependent"),
)
# Two compared plays reset the same envs at the same steps, so these faults affect both equally.
OF_RESETS = ("reset_disturbs_others", "reset_incomplete", "episode_leak")
OWNERSHIP = ("input_mutated", "output_overwritten")
# Play goes on after these errors. After any other, later faults would only be its effects.
SURVIVABLE = (
    *OWNERSHIP,
    "unknown_key",
    "wrong_dtype",
    "out_of_range",
    "done_mismatch",
    "empty_mask",
)
# These errors spoil no other check's experiments.
HARMLESS = (
    *(*OF_RESETS, *SURVIVABLE, "missing_key", "group_map", "group_shape", "torchrl_refuses"),
    *("order_dependent", "broken_protocol", "broken_rule"),
)
