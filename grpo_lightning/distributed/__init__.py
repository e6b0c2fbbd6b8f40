"""Communication between ranks, and access to sharded weights. The callbacks and the engines both use this."""
