"""XLNet (Yang, Dai et al., 2019)."""
