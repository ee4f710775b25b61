"""What mlx-lm's loaders, tools and sharding expect of a model."""
