"""Every private or version-bound call into torch, tensordict and TorchRL."""
