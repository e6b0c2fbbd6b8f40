"""Lightning projects that use the callbacks without GRPOModule."""
