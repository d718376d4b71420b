"""llama.cpp's route for filling in the middle, as editors use it."""
