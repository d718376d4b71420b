"""The routes that TabbyAPI has beyond OpenAI's."""
