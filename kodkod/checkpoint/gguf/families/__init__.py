"""One file for each family: its keys, its tensor names, and how to undo the changes of its converter."""
