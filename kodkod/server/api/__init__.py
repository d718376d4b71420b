"""The routes: a module or folder for each dialect, and the code that they share."""
