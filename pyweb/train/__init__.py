"""Calibration (GPTQ), the training of DASH routers, and evaluation. Native only."""
