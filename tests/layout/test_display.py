import pytest

import marlspec as ms
from marlspec._extras import require
from marlspec.examples import FuelMarket
from marlspec.plot import plot_rollout

NAME = "<img src=x onerror='1'>$_$"


def test_names_are_escaped_in_html():
    layout = ms.Layout(2).group(NAME, [NAME], observe={NAME: ms.Real(1)}, act=None)
    problem = ms.Problem(NAME, NAME, (NAME,), NAME, expected=f"f[{NAME}]", location=(NAME, 1))
    report = ms.Report(NAME, [problem], [NAME], {NAME: NAME})
    for shown in (layout, problem, ms.SpecError([problem]), report):
        assert "<img" not in shown._repr_html_() and "&lt;img" in shown._repr_html_()


def test_each_role_of_axis_is_marked():
    html = FuelMarket().layout._repr_html_()
    assert all(f'title="{role} axis"' in html for role in ("env", "agent", "feature"))


def test_a_plot_draws_each_agent_against_the_bounds():
    pytest.importorskip("matplotlib").use("agg")
    env = FuelMarket()
    data = env.rollout(6)
    axes = plot_rollout(data, env.layout, env=1, keys=["traders.prices"]).axes[2]
    leaf = env.layout.leaves["traders", "prices"]
    *agents, low, high = (list(line.get_ydata()) for line in axes.lines)
    assert agents == data["traders", "prices"][1, :, :, 2].T.tolist()
    assert (low[0], high[0]) == (leaf.low[2].item(), leaf.high[2].item())


def test_a_missing_extra_gives_its_install_command():
    assert require("json", "plot").loads("1") == 1
    with pytest.raises(ImportError, match=r'pip install "marlspec\[plot\]"'):
        require("absent_library", "plot")
