"""`kodkod plan`: what a model will take on each device, before it is downloaded or loaded."""
