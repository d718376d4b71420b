"""From a conversation to a prompt, and from a reply's text to its thoughts, answer and tool calls."""
