"""Upper bounds on the optimal return, and certificates from them."""
