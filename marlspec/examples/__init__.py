"""Small, learnable tasks that show each way to write an env."""

from marlspec.examples.foraging import Foraging
from marlspec.examples.fuel_market import FuelMarket
from marlspec.examples.predator_prey import PredatorPrey
from marlspec.examples.swarm import Swarm
from marlspec.examples.tic_tac_toe import TicTacToe
from marlspec.examples.vmap_swarm import VmapSwarm

__all__ = ["Foraging", "FuelMarket", "PredatorPrey", "Swarm", "TicTacToe", "VmapSwarm"]
