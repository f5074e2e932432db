"""`convert --calibrate`: 4-bit weights that are rounded to suit what the network really feeds them. Native only."""
