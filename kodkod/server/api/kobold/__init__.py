"""KoboldAI's API, with the additions of KoboldCpp that SillyTavern and KoboldAI Lite use."""
