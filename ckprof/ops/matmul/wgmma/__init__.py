"""Products by TMA and wgmma, for Hopper."""
