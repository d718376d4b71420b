"""What every route needs of HTTP: errors, keys, admission, bodies and streams."""
