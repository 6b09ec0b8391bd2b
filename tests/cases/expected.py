"""The one problem that each faulty case must draw."""

# A kind of fault, or a case's name where it departs from its kind.
CODES = {
    "trailing_dim": "missing_trailing_one",
    "missing_agent_dim": "missing_agent_axis",
    "fully_flattened_state": "wrong_shape",
    "scalar_time_limit": "missing_env_axis",
    "swapped_axes": "swapped_axes",
    "hidden_broadcast": "size_dependent",
    "hard_coded_size": "size_dependent",
    "squeeze": "size_dependent",
    "squeezed_distance": "missing_env_axis",
    "scrambled_reshape": "envs_mixed",
    "env_axis_reduction": "envs_mixed",
    "reset_disturbs_others": "reset_disturbs_others",
    "reset_misses_chosen": "reset_incomplete",
    "dtype": "wrong_dtype",
    "undeclared_key": "unknown_key",
    "missing_key": "missing_key",
    "state_only_at_reset": "missing_key",
    "score_only_at_end": "unknown_key",
    "late_double_penalty": "wrong_dtype",
    "unflattened_terminal_state": "wrong_shape",
    "out_of_bounds": "out_of_range",
    "non_finite": "non_finite",
    "done_mismatch": "done_mismatch",
    "aliasing": "output_overwritten",
    "input_mutation": "input_mutated",
    "seed_ignored": "seed_ignored",
    "episode_leak": "episode_leak",
    "empty_mask": "empty_mask",
    "group_shape": "group_shape",
    "group_map": "group_map",
    "episodes_repeat": "episodes_repeat",
    "shared_state": "shared_state",
    "action_ignored": "action_ignored",
    "gradient": "carries_gradient",
    "done_after_reset": "done_after_reset",
    "crash": "crash",
    "bounds": "bad_bounds",
    "identical_envs": "envs_identical",
    "agent_scramble": "agents_scrambled",
    "agent_misrouted": "agents_misrouted",
    "agent_collapsed": "agents_collapsed",
    "first_agent_chooses": "action_ignored",
    "last_agent_unpaid": "agent_left_out",
    "pair_transposed": "pair_transposed",
    "dead_still_move": "dead_agent_acts",
    "dead_still_earn": "dead_agent_earns",
    "dead_still_seen": "dead_agent_seen",
    "left_out": "agent_left_out",
    "stale": "stale_output",
    "mask_before_update": "stale_output",
    "mask_lies": "mask_mismatch",
}
WARNINGS = {"action_ignored", "carries_gradient", "envs_identical", "stale_output"}
WARNINGS |= {"agents_misrouted", "agents_collapsed", "agent_left_out", "pair_transposed"}
WARNINGS |= {"dead_agent_acts", "dead_agent_earns", "dead_agent_seen", "mask_mismatch"}


def expected(case):
    code = CODES.get(case.name) or CODES[case.kind]
    is_mended = case.name == "flat_reward"  # by TorchRL's step
    return code, "warning" if code in WARNINGS or is_mended else "error"


# The check that finds a code, where it is neither "specs" nor "outputs".
CHECKS = {
    **dict.fromkeys(("missing_agent_axis", "missing_env_axis", "swapped_axes"), "sizes"),
    **dict.fromkeys(("size_dependent", "out_of_range"), "sizes"),
    **dict.fromkeys(("envs_mixed", "reset_disturbs_others"), "independence"),
    **dict.fromkeys(("reset_incomplete", "episode_leak"), "resets"),
    **dict.fromkeys(("output_overwritten", "input_mutated"), "ownership"),
    **dict.fromkeys(("seed_ignored", "episodes_repeat", "shared_state"), "seeding"),
    "action_ignored": "actions",
    "envs_identical": "starts",
}


def checks_for(case):
    """Those that a faulty case needs."""
    return {"specs", "outputs", CHECKS.get(expected(case)[0], "outputs")}
