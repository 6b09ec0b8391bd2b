"""Every problem code. They are stable, and docs/codes.md explains each."""

from __future__ import annotations

from collections.abc import Collection

from marlspec.problems import did_you_mean, refusal

CODES = """
bad_layout bad_argument bad_state bad_file too_long untraceable
missing_env_axis missing_agent_axis swapped_axes missing_trailing_one extra_axis wrong_encoding
wrong_shape wrong_dtype wrong_device not_a_tensor unknown_key missing_key
out_of_range non_finite illegal_action empty_mask done_mismatch done_after_reset
group_shape group_map bad_bounds misplaced_flag nested_flags state_as_input
crash size_dependent carries_gradient input_mutated output_overwritten
envs_mixed reset_disturbs_others reset_incomplete episode_leak
seed_ignored episodes_repeat envs_identical shared_state action_ignored
time_limit_terminates resets_in_step broken_promise
agents_scrambled agents_misrouted agents_collapsed agent_left_out pair_transposed
stale_output lost_update mask_mismatch dead_agent_acts dead_agent_earns dead_agent_seen
batch_collapsed samples_mixed mask_ignored memory_not_carried memory_not_cleared agents_as_time
broken_protocol order_dependent
differs starts_differ never_compared broken_rule
bad_plan breaking_change layout_changed checker_failed incomplete
""".split()  # noqa: SIM905
SHAPES = (
    *("missing_env_axis", "missing_agent_axis", "swapped_axes", "missing_trailing_one"),
    *("extra_axis", "wrong_shape", "size_dependent"),
)
OWNERSHIP = ("input_mutated", "output_overwritten")


def known_codes(codes: Collection[str] | str) -> set[str]:
    """The codes as a set; a misspelt one would silently ignore nothing."""
    chosen = {codes} if isinstance(codes, str) else set(codes)
    for code in chosen.difference(CODES):
        raise refusal(f"there is no code {code!r}", did_you_mean(code, CODES), code="bad_argument")
    return chosen
