"""transformers' models, taken apart into units that one rank computes."""
