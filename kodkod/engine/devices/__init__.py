"""The devices of a load: their memory budgets, what goes on each, and copies between them."""
