"""The commands besides `serve`, each in a folder."""
