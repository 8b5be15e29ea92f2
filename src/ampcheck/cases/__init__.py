"""Cases as data: their names, features, validity and tiers."""
