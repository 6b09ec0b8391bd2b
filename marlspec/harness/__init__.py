"""What the checks, `compare`, the proof and the policy checks share: plays and the scheduler."""
