"""From a `config.json` to an `Architecture`."""
