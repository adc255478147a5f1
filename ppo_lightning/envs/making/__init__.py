"""Makes environments from an id, a factory or an instance, and wraps them."""
