"""Small correct games of many kinds. None may give a problem, and `alike` must be right."""

import pytest
import torch
from test_agents import agent_report

import marlspec as ms

pytestmark = pytest.mark.slow


class Game(ms.FunctionalEnv):
    """Each agent has a `stock`, observes it with one more number, and acts with one."""

    layout = ms.Layout(envs=4, horizon=8).group(
        "team", 5, observe={"stock": ms.Real(1), "news": ms.Real(1)}, act=ms.Real(1, 0, 1)
    )
    alike = True

    def initial(self):
        stock = 1 + torch.rand(*self.shape_of("team"), 1)
        return {"stock": stock, "news": torch.zeros_like(stock)}

    def transition(self, state, action):
        stock, news, reward = self.rules(state["stock"], state["news"], action["team"])
        return ms.Step({"stock": stock, "news": news}, reward={"team": reward})

    def observe(self, state):
        return {"team": state}


class SecondPriceAuction(Game):
    def rules(self, stock, news, bid):
        best, second = bid.topk(2, -2).values.split(1, -2)
        gain = (bid == best) * (stock - second)
        return 1 + torch.rand_like(stock), second.expand_as(stock), gain


class PublicGoods(Game):
    def rules(self, stock, news, share):
        pot = 1.6 * (share * stock).mean(-2, keepdim=True)
        return stock * (1 - share) + pot, pot.expand_as(stock), pot - share * stock


class RandomPartners(Game):
    alike = None  # only on average: the same draws pair other agents

    def rules(self, stock, news, gift):
        partner = torch.rand_like(stock).argsort(-2)
        got = gift.gather(-2, partner.argsort(-2))
        return stock + got - gift, got, 2 * got - gift


class RankedPay(Game):
    def rules(self, stock, news, effort):
        rank = (stock + effort).argsort(-2).argsort(-2).float()
        return stock + effort, rank, rank - effort


class Inertia(Game):
    def rules(self, stock, speed, push):
        stock = stock + speed
        return stock, 0.9 * speed + push - 0.5, -stock.abs()


class CostsFirst(Game):
    def rules(self, stock, news, push):
        return stock + push - 0.5, push, -stock.square() - 0.1 * push


class RingOfGifts(Game):
    alike = False

    def rules(self, stock, news, gift):
        got = gift.roll(1, -2)
        return stock, got, 3 * got - gift


class SupplyChain(Game):
    alike = False

    def rules(self, stock, due, order):
        asked = torch.cat([torch.rand_like(order[..., :1, :]), order[..., :-1, :]], -2)
        stock = stock + due - asked
        return stock, order, -stock.abs()


class Platoon(Game):
    alike = False

    def rules(self, gap, speed, pedal):
        speed = speed + pedal - 0.5
        gap = gap + speed.roll(1, -2) - speed
        return gap, speed, -(gap - 1).abs()


class Whispers(Game):
    alike = False

    def rules(self, stock, heard, said):
        return stock, said.roll(1, -2), -(said - heard).abs()


class PriceSetter(Game):
    alike = False

    def rules(self, stock, news, bid):
        price = bid[..., :1, :].expand_as(bid)
        return stock + bid * (1 - price), price, bid * (1 - price)


class Tag(Game):
    """The state names an agent by its number."""

    def initial(self):
        return super().initial() | {
            "it": torch.randint(self.shape_of("team")[-1], (*self.batch_size, 1, 1))
        }

    def transition(self, state, action):
        stock = state["stock"] + action["team"]
        is_it = (torch.arange(stock.shape[-2]).unsqueeze(-1) == state["it"]).float()
        state = {"stock": stock, "news": is_it, "it": stock.argmin(-2, keepdim=True)}
        return ms.Step(state, reward={"team": stock - is_it})

    def observe(self, state):
        return {"team": {"stock": state["stock"], "news": state["news"]}}


@pytest.mark.parametrize("game", Game.__subclasses__())
def test_a_correct_game_draws_no_problem(game):
    report = agent_report(game, steps=8)
    assert report.problems == []
    assert report.facts["alike"].holds is game.alike, report.facts["alike"]
