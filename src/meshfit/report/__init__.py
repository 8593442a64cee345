"""Results as terminal tables and as JSON."""
