"""From devices, nodes, links and prices to a `Cluster`."""
