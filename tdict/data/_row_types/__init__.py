"""The rule that the replay buffer and the shard writer share: the first row fixes the types."""
