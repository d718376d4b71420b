"""The real SillyTavern and Open WebUI, in headless Chromium, against a real server and a real quantized model.

    .venv/bin/python -m pytest -m slow tests/clients

They need `chromium` on PATH, and SillyTavern needs Node.js 20 or later; without those they are skipped. The first run
downloads SmolLM2-135M-Instruct, and installs each client with npm or pip. The clients then run offline, on loopback.

KODKOD_CLIENTS      where the clients are installed; ~/.cache/kodkod-clients by default
KODKOD_SCREENSHOTS  where a screenshot of each step is saved; pytest's temporary folder by default
"""
