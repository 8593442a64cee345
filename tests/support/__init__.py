"""What the tests share: tiny models, plain references and the parity harness."""
