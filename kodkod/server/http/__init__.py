"""The HTTP that every route needs: errors, keys, admission, bodies and streams."""
