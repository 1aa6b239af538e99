"""Settings: their schema, parsing and validation, and all use of Hydra and OmegaConf."""
