"""Working across ranks and with sharded weights. The callbacks and the engines both build on this."""
