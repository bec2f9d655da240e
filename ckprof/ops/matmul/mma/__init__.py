"""Products by cp.async and mma.sync, for any GPU with tensor cores."""
