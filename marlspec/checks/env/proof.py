"""The proof of shapes, for a FunctionalEnv."""

from marlspec.checks.proof.prove import add_proof
from marlspec.checks.runner import Check

CHECK = Check(
    "proof",
    add_proof,
    ("alike", "endings", "deaths", "masks", "tables"),
    lambda tester: tester.is_functional,
)
