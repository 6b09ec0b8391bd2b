"""The checks of the agent axis, on a repeated auction with budgets, masks and bankruptcies."""

import pytest
from cases.auction import CASES
from test_agents import agent_report

pytestmark = pytest.mark.slow

# first_bidders_value and rivals_transposed are not found.
CAUGHT = {
    "ranked_rewards": "agents_misrouted",
    "joined_columns": "agents_scrambled",
    "shares_shifted": "dead_agent_acts",  # among the living, it could be a message
    "last_bid_ignored": "action_ignored",
    "bankrupts_earn": "dead_agent_earns",
    "bankrupts_seen": "dead_agent_seen",
    "stale_accounts": "stale_output",
    "shared_mask": "mask_mismatch",
}


@pytest.mark.parametrize(
    "case", [c for c in CASES if c.kind == "ok" or c.name in CAUGHT], ids=lambda c: c.name
)
def test_only_a_faulty_auction_draws_a_problem(case):
    report = agent_report(case.make, dict(zip(("num_envs", "n_agents"), case.sizes)))
    wanted = [] if case.kind == "ok" else [(CAUGHT[case.name], case.key)]
    assert [(problem.code, problem.key) for problem in report.problems] == wanted
