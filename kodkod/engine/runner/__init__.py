"""Running one step of a model: input buffers and graphs."""
