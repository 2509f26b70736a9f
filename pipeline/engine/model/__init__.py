"""An mlx-lm model as the engine sees it: its weights, its layers, and the hooks around them."""
