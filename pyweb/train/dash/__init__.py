"""`fit-router`: DASH routers for a model that was trained dense, distilled from its own attention. Native only."""
