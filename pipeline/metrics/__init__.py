"""How well a step agrees with its `gold`. `statistics` and `intervals` are slow to import."""
