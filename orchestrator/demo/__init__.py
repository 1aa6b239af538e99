"""A small trained network and its data, so that a sweep runs straight after installation."""
